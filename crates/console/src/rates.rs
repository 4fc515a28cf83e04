//! Packet rates, sampled every `statint`.

use ib2roce_core::pgm::Counts;
use ib2roce_core::stats::Stats;
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, PerSide, Side, Time};

use crate::report::side_name;

/// How fast one counter runs, in a second.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rate {
    count: u64,
    pub(crate) now: u64,
    pub(crate) peak: u64,
}

impl Rate {
    fn sample(&mut self, count: u64, seconds: f64) {
        self.now =
            ((count - std::mem::replace(&mut self.count, count)) as f64 / seconds).round() as u64;
        self.peak = self.peak.max(self.now);
    }
}

/// One lane's queue on one side.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ChannelRates {
    pub(crate) received: Rate,
    pub(crate) sent: Rate,
}

#[derive(Clone, Debug)]
pub(crate) struct Rates {
    pub(crate) sampled_at: Time,
    pub(crate) lanes: Vec<PerSide<ChannelRates>>,
    /// ODATA, SPMs, RDATA and NCFs.
    pgm: PerSide<[Rate; 4]>,
}

impl Rates {
    pub(crate) fn new(lanes: usize, now: Time) -> Rates {
        Rates { sampled_at: now, lanes: vec![PerSide::default(); lanes], pgm: PerSide::default() }
    }

    pub(crate) fn sample(&mut self, stats: &Stats, now: Time) {
        let seconds = now.since(std::mem::replace(&mut self.sampled_at, now)).as_secs_f64();
        for side in Side::BOTH {
            for (rates, lane) in self.lanes.iter_mut().zip(stats.lanes()) {
                rates[side].received.sample(lane.directions[side].received(), seconds);
                rates[side]
                    .sent
                    .sample(lane.directions[side.other()].outcomes().forwarded(), seconds);
            }
            let Counts { odata, spm, rdata, ncf, .. } = stats.pgm(side);
            for (rate, count) in self.pgm[side].iter_mut().zip([odata, spm, rdata, ncf]) {
                rate.sample(count, seconds);
            }
        }
    }

    pub(crate) fn reset_peaks(&mut self) {
        for channel in self.lanes.iter_mut().flat_map(|lane| &mut lane.0) {
            channel.received.peak = 0;
            channel.sent.peak = 0;
        }
    }

    /// Packets a second received and sent on `side`.
    pub(crate) fn side(&self, side: Side) -> (u64, u64) {
        let sum =
            |rate: fn(&ChannelRates) -> u64| self.lanes.iter().map(|lane| rate(&lane[side])).sum();
        (sum(|it| it.received.now), sum(|it| it.sent.now))
    }

    pub(crate) fn line<V: Verbs>(&self, control: &Control<V>) -> String {
        let sides = Side::BOTH.into_iter().filter(|&side| control.port(side).is_some()).map(|side| {
            let (received, sent) = self.side(side);
            let name = side_name(side);
            let [odata, spm, rdata, ncf] = self.pgm[side].map(|rate| rate.now);
            format!("{name}(pps_in={received} pps_out={sent} [ODATA={odata},SPM={spm},RDATA={rdata},NCF={ncf}])")
        });
        sides.collect::<Vec<_>>().join(" ")
    }
}
