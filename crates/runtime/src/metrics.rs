//! `--metrics`: the port is opened before the devices, and served once the workers have their CPUs.

use std::net::TcpListener;

use anyhow::{Context, Result};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Time};
use ib2roce_metrics::Exporter;
use ib2roce_settings::Settings;
use tracing::info;

pub(super) fn bind(settings: &Settings) -> Result<Option<TcpListener>> {
    Ok(settings.metrics.map(ib2roce_metrics::bind).transpose()?)
}

pub(super) fn serve<V: Verbs>(
    listener: Option<TcpListener>,
    control: &mut Control<V>,
    settings: &Settings,
    now: Time,
) -> Result<Option<Exporter>> {
    let Some(listener) = listener else { return Ok(None) };
    info!("metrics are at http://{}/metrics", listener.local_addr()?);
    let exporter = Exporter::start(listener, control, settings.metrics_groups, now);
    exporter.map(Some).context("cannot start serving metrics")
}
