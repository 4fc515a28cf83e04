//! What settings need from the machine.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use crate::names::Names;

/// The names and files of a machine.
pub trait Host: Send + Sync {
    /// The first IPv4 address of a host name.
    fn address(&self, name: &str) -> Option<Ipv4Addr>;

    /// Says that a command begins in a program that runs, and that cannot wait long for names.
    fn hurry(&self) {}

    /// The port of a service name.
    fn port(&self, service: &str) -> Option<u16>;

    /// The first `most` bytes of a file.
    fn read(&self, path: &Path, most: usize) -> io::Result<Vec<u8>>;

    /// One name for all the paths that lead to a file.
    fn identify(&self, path: &Path) -> PathBuf {
        path.components().collect()
    }

    /// Whether this is a pipe or a device, where reading again would wait or find nothing.
    fn is_stream(&self, _path: &Path) -> bool {
        false
    }
}

/// This machine.
pub(crate) struct System(Names);

impl Default for System {
    fn default() -> System {
        System(Names::new(|name| {
            dns_lookup::lookup_host(name).ok()?.find_map(|address| match address {
                IpAddr::V4(address) => Some(address),
                IpAddr::V6(_) => None,
            })
        }))
    }
}

impl Host for System {
    fn address(&self, name: &str) -> Option<Ipv4Addr> {
        self.0.address(name)
    }

    fn hurry(&self) {
        self.0.hurry();
    }

    fn port(&self, service: &str) -> Option<u16> {
        Some(dns_lookup::getaddrinfo(None, Some(service), None).ok()?.next()?.ok()?.sockaddr.port())
    }

    fn read(&self, path: &Path, most: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(path)?.take(most as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn identify(&self, path: &Path) -> PathBuf {
        fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
    }

    fn is_stream(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|it| !it.is_file() && !it.is_dir())
    }
}
