//! The effective config, as it is recorded.

use std::collections::HashMap;

use ib2roce_core::verbs::{LinkLayer, Verbs};
use ib2roce_core::{Config, Control, Flow, GroupView, Protocol, Side};
use ib2roce_settings::{Settings, units};

use crate::entry::{Feed, Group, Numbers, Port, Setup};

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
    let feed = |it: &ib2roce_core::Feed| Feed {
        name: it.name.to_string(),
        rate_limit: it.rate_limit.map(|limit| limit.to_string()),
        max_age_ns: it.max_age.or(config.max_age).map(units::nanos),
    };
    let mut feeds: Vec<_> = config.feeds.iter().map(feed).collect();
    let mut places: HashMap<_, _> = config.feeds.iter().map(|it| it.name).zip(0..).collect();
    let groups = control.groups().map(|view| Group {
        address: view.group.address(),
        port: view.group.port,
        format: view.group.format.to_string(),
        tos: view.group.traffic_class,
        lane: view.lane as u16,
        from_ib: view.group.flow != Flow::From(Side::Roce),
        from_roce: view.group.flow != Flow::From(Side::Ib),
        feed: *places.entry(view.group.feed).or_insert_with(|| {
            feeds.push(feed(&ib2roce_core::Feed::new(view.group.feed)));
            feeds.len() as u32 - 1
        }),
        numbers: numbers(view.group.effective_protocol()),
        tracked: is_tracked(config, &view),
    });
    let groups = groups.collect();
    Setup {
        lanes: config.lanes as u16,
        workers: config.workers as u16,
        ports: Side::BOTH.map(port),
        settings: options(settings),
        groups,
        feeds,
        ..Setup::default()
    }
}

/// What the sequence numbers of `protocol` count, if it has any.
pub(crate) fn numbers(protocol: Protocol) -> Option<Numbers> {
    match protocol {
        Protocol::None => None,
        Protocol::Pgm => Some(Numbers::Pgm),
        Protocol::MoldUdp64 => Some(Numbers::Messages),
        _ => Some(Numbers::Packets),
    }
}

/// PGM is the default, so a group may have that protocol and carry something else.
fn is_tracked(config: &Config, view: &GroupView) -> bool {
    let counts = view.counts.0.iter();
    let unparsed: u64 = counts.clone().map(|it| it.sequence.unparsed).sum();
    let parses = unparsed <= counts.map(|it| it.outcomes.total()).sum::<u64>().div_ceil(2);
    numbers(view.group.effective_protocol())
        .is_some_and(|numbers| parses && (config.pgm.track || numbers != Numbers::Pgm))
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
