//! The sizes of queues and CQs.

use crate::verbs::{Limits, QueueSpec};
use crate::{Config, ConfigError};

/// The depth of a receive queue, which is also where a direction keeps its backlog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ring(u32);

impl Ring {
    /// Holds 10 ms of 4 KiB packets at 100 Gb/s, and is the most that mlx5 allows.
    pub const DEFAULT: Ring = Ring(32_768);

    const SMALLEST: u32 = 8;

    /// Keeps a 100 Gb/s link busy for a third of a millisecond with 4 KiB packets.
    const MOST_SENDS: u32 = 1024;

    /// The buffers that it holds.
    pub fn buffers(self) -> u32 {
        self.0
    }

    /// The ring that `config` asks for.
    pub(crate) fn wanted(config: &Config) -> Result<Ring, ConfigError> {
        let rings = 2 * config.lanes;
        match config.buffers {
            Some(buffers) if (buffers as usize) < rings * Self::SMALLEST as usize => {
                let needed = rings * Self::SMALLEST as usize;
                Err(ConfigError::TooFewBuffers { buffers, rings, needed })
            }
            Some(buffers) => Ok(Ring(buffers / rings as u32)),
            None => Ok(Self::DEFAULT),
        }
    }

    /// The ring that `config` asks for, or as much of it as a device with `limits` promises.
    pub(crate) fn fit(config: &Config, limits: &Limits) -> Result<Ring, ConfigError> {
        Ok(Ring::wanted(config)?.within(limits, |_| false))
    }

    /// This ring, or as much of it as a device allows. A device may understate its `limits`, so it
    /// is asked whether it `takes` the whole depth, and then each power of two below that.
    pub(crate) fn within(self, limits: &Limits, mut takes: impl FnMut(u32) -> bool) -> Ring {
        let most = self.0.min(limits.completions);
        let promised = most.min(limits.work_requests);
        let smaller = |&depth: &u32| Some(1 << depth.checked_sub(1)?.checked_ilog2()?);
        let depths = std::iter::successors(Some(most), smaller);
        Ring(depths.take_while(|&it| it > promised).find(|&it| takes(it)).unwrap_or(promised))
    }

    /// The queue for this ring, with CQs that cannot overrun.
    ///
    /// A CQ overruns when it must hold more unpolled completions than it has entries. That cannot
    /// happen here:
    ///
    /// 1. Each CQ is fed by exactly one work queue.
    /// 2. A work request makes at most one completion. Unsignaled sends count too, because they
    ///    complete when they fail or are flushed.
    /// 3. The queue's ledger holds a request from its post until its completion has been polled,
    ///    and refuses to hold more than `receives` or `sends`. The bound is ours and not the
    ///    provider's, which rounds up and may free slots without a poll.
    /// 4. Nothing is posted during a poll, so the adapter has been told of consumed entries (mlx5
    ///    tells it as the poll ends) before their credits are used again.
    ///
    /// So a CQ never holds more completions than its queue has credits, and one entry a credit is
    /// enough. A send queue takes at most a quarter of a ring, whose buffers it borrows.
    pub(crate) fn queue(self, config: &Config, limits: &Limits) -> Result<QueueSpec, ConfigError> {
        let receives = self.0;
        let sends = self.0.div_ceil(4).min(Self::MOST_SENDS);
        let sends = sends.min(limits.work_requests);
        let mut spec = QueueSpec::new(receives, sends, config.max_groups as u16);
        spec.receive_entries = config.cq_entries.unwrap_or(receives);
        spec.send_entries = sends;
        spec.features = config.features();
        spec.moderation = config.moderation.unwrap_or_default();
        let entries = spec.receive_entries;
        let limit = limits.completions;
        if (receives..=limit).contains(&entries) {
            Ok(spec)
        } else {
            Err(ConfigError::CqEntries { entries, receives, limit })
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MLX5: Limits = Limits { work_requests: 32_768, completions: 4_194_303, groups: 1 };

    fn queue(config: &Config, limits: Limits) -> Result<QueueSpec, ConfigError> {
        Ring::fit(config, &limits)?.queue(config, &limits)
    }

    #[test]
    fn the_ring_is_as_deep_as_the_setting_and_the_device_allow() {
        let sizes = |buffers, lanes, limits| {
            let spec = queue(&Config { buffers, lanes, ..Config::default() }, limits).unwrap();
            (spec.receives, spec.sends)
        };
        assert_eq!(sizes(None, 1, MLX5), (32_768, 1024));
        assert_eq!(sizes(None, 1, Limits { work_requests: 16_351, ..MLX5 }), (16_351, 1024));
        assert_eq!(sizes(None, 1, Limits { completions: 32_767, ..MLX5 }), (32_767, 1024));
        assert_eq!(sizes(Some(6000), 3, MLX5), (1000, 250));
        assert_eq!(sizes(Some(48), 3, MLX5), (8, 2));
    }

    #[test]
    fn a_device_that_understates_its_limit_gives_the_deepest_ring_that_it_takes() {
        let limits = Limits { work_requests: 8192, ..MLX5 };
        let depth = |wanted, real| Ring(wanted).within(&limits, |depth| depth <= real).0;
        assert_eq!(depth(32_768, 32_768), 32_768);
        assert_eq!(depth(20_000, 32_768), 20_000);
        assert_eq!(depth(100_000, 32_768), 32_768);
        assert_eq!(depth(32_768, 8192), 8192);
        assert_eq!(Ring(8192).within(&limits, |_| unreachable!("it is promised")).0, 8192);
    }

    #[test]
    fn settings_that_break_the_bound_are_refused() {
        let with = |buffers, cq_entries| {
            queue(&Config { buffers, cq_entries, lanes: 3, ..Config::default() }, MLX5)
        };
        assert!(matches!(with(None, Some(32_767)), Err(ConfigError::CqEntries { .. })));
        assert!(matches!(with(None, Some(4_194_304)), Err(ConfigError::CqEntries { .. })));
        assert_eq!(with(None, Some(65_536)).unwrap().receive_entries, 65_536);
        assert_eq!(
            with(Some(47), None),
            Err(ConfigError::TooFewBuffers { buffers: 47, rings: 6, needed: 48 })
        );
    }

    proptest! {
        #[test]
        fn every_credit_has_a_cq_entry(buffers in 16..1_000_000_u32, work_requests in 1..100_000_u32, completions in 1..100_000_u32) {
            let config = Config { buffers: Some(buffers), ..Config::default() };
            let spec = queue(&config, Limits { work_requests, completions, groups: 1 }).unwrap();
            for (credits, entries) in [(spec.receives, spec.receive_entries), (spec.sends, spec.send_entries)] {
                prop_assert!((1..=work_requests).contains(&credits));
                prop_assert!((credits..=completions).contains(&entries));
            }
        }
    }
}
