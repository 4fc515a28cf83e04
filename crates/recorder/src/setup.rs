//! The effective config, as it is recorded.

use ib2roce_core::verbs::{LinkLayer, Verbs};
use ib2roce_core::{Control, Flow, Side};
use ib2roce_settings::{Settings, units};

use crate::entry::{Group, Port, Setup};

/// The setup, without its time. A closed port keeps what was known of it `before`.
pub(crate) fn describe<V: Verbs>(
    control: &Control<V>,
    settings: &Settings,
    before: &Setup,
) -> Setup {
    let port = |side: Side| {
        let view = control.port(side)?;
        let before = before.ports[side as usize].as_ref();
        Some(Port {
            device: view.name.device,
            number: view.name.number,
            interface: view.interface.or_else(|| before?.interface.clone()),
            ethernet: view.link_layer == LinkLayer::Ethernet,
            mtu: before.filter(|_| view.mtu == 0).map_or(view.mtu, |port| port.mtu),
            ring: control.ring(side)?.buffers(),
            has_out_of_buffer: control.stats().port(side).out_of_buffer().is_some(),
        })
    };
    let config = control.config();
    let groups = control.groups().map(|view| Group {
        address: view.group.address(),
        port: view.group.port,
        format: view.group.format.to_string(),
        tos: view.group.traffic_class,
        lane: view.lane as u16,
        from_ib: view.group.flow != Flow::From(Side::Roce),
        from_roce: view.group.flow != Flow::From(Side::Ib),
    });
    Setup {
        lanes: config.lanes as u16,
        workers: config.workers as u16,
        ports: Side::BOTH.map(port),
        settings: options(settings),
        groups: groups.collect(),
        ..Setup::default()
    }
}

fn options(settings: &Settings) -> Vec<(String, String)> {
    fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
        let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
        if items.is_empty() { "none".to_owned() } else { items.join(",") }
    }
    let config = &settings.config;
    let options = [
        ("poll", format!("{:?}", config.poll).to_lowercase()),
        ("spin", units::span(config.spin)),
        ("budget", config.budget.to_string()),
        ("batch", config.batch.to_string()),
        ("max-age", list(config.max_age.map(units::span))),
        ("cpus", list(&settings.cpus)),
        ("realtime", list(settings.realtime)),
        ("stall-threshold", units::span(config.stall_threshold)),
        ("standby", if config.standby { "on" } else { "off" }.to_owned()),
        ("ttl", config.ttl.to_string()),
        ("peers", list(&config.peers)),
        ("sources", list(&config.sources)),
    ];
    let features = settings.features().into_iter().map(|it| (it.name, it.value.to_string()));
    options.into_iter().chain(features).map(|(name, value)| (name.to_owned(), value)).collect()
}
