//! `check --hosts`: groups that several hosts bridge the same way, so that receivers hear each
//! packet twice.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use ib2roce_core::Plan;
use serde::Serialize;

use super::report::Direction;
use crate::options::Settings;

#[derive(Default, Serialize)]
pub(super) struct Report {
    hosts: Vec<Host>,
    bridged_twice: Vec<Twice>,
}

#[derive(Serialize)]
struct Host {
    file: String,
    groups: usize,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Twice {
    address: Ipv4Addr,
    direction: Direction,
    files: Vec<String>,
}

impl Report {
    pub(super) fn read(files: &[String]) -> Result<Report> {
        let mut report = Report::default();
        let mut carriers = BTreeMap::<_, [Vec<_>; 2]>::new();
        let ways = [Direction::IbToRoce, Direction::RoceToIb];
        for file in files {
            let context = || format!("the host of {file}");
            let Settings { config, warnings, .. } =
                Settings::from_file(file).with_context(context)?;
            Plan::new(&config).with_context(context)?;
            for group in &config.groups {
                let direction = Direction::of(group, &config);
                for (way, files) in ways.iter().zip(carriers.entry(group.address()).or_default()) {
                    if [*way, Direction::Both].contains(&direction) {
                        files.push(file.clone());
                    }
                }
            }
            report.hosts.push(Host { file: file.clone(), groups: config.groups.len(), warnings });
        }
        for (address, [to_roce, to_ib]) in carriers {
            let found = if to_roce == to_ib {
                vec![(Direction::Both, to_roce)]
            } else {
                ways.into_iter().zip([to_roce, to_ib]).collect()
            };
            let twice = found.into_iter().filter(|(_, files)| files.len() > 1);
            let twice = twice.map(|(direction, files)| Twice { address, direction, files });
            report.bridged_twice.extend(twice);
        }
        Ok(report)
    }

    pub(super) fn is_clean(&self) -> bool {
        self.bridged_twice.is_empty()
    }

    pub(super) fn warnings(&self) -> usize {
        self.hosts.iter().map(|host| host.warnings.len()).sum()
    }

    pub(super) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for Host { file, groups, warnings } in &self.hosts {
            writeln!(out, "{file}: {groups} group{}", if *groups == 1 { "" } else { "s" })?;
            warnings.iter().try_for_each(|warning| writeln!(out, "Warning: {warning}"))?;
        }
        writeln!(out)?;
        for Twice { address, direction, files } in &self.bridged_twice {
            writeln!(out, "{address} is bridged {} by {}", direction.words(), files.join(" and "))?;
        }
        if self.is_clean() {
            return writeln!(out, "No group is bridged twice.");
        }
        writeln!(
            out,
            "Receivers hear these groups more than once. Keep each in one file; a failover pair \
             is given as one file."
        )
    }
}
