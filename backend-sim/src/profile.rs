//! Where adapters differ, and what their calls cost.

use std::time::Duration;

use ib2roce_core::verbs::{Feature, Features};

/// How an adapter behaves.
///
/// The switches marked *unconfirmed* are behaviour inside hardware that no source settles. The
/// named profiles hold the likelier value, and the soak tries both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// What it is modelled on.
    pub name: &'static str,
    /// The most work requests on one queue.
    pub work_requests: u32,
    /// What it reports instead, if that is less. Linux 6.12's mlx5 reports 8192.
    pub reported_work_requests: Option<u32>,
    /// The most entries in one CQ.
    pub completions: u32,
    /// The most groups attached on the device.
    pub groups: u32,
    /// What it accepts when a queue is created.
    pub features: Features,
    /// A CQ holds one less than the next power of two, and not just what was asked for.
    pub rounds_cqs_up: bool,
    /// Arming a CQ that holds completions raises an event at once.
    pub fires_on_arming: bool,
    /// The port has an `out_of_buffer` counter.
    pub counts_out_of_buffer: bool,
    /// A failed send leaves the queue in SQE, and not in ERR.
    pub has_sqe: bool,
    /// Losing the link puts the queues in ERR.
    pub link_loss_fails_queues: bool,
    /// A RoCE port's GID comes back from a flap at another index.
    pub flap_moves_gid: bool,
    /// Once the device is removed, arming and taking events fail with `EIO`.
    pub removal_fails_calls: bool,
    /// It accepts loopback blocking, and echoes all the same.
    pub echoes_anyway: bool,
    /// The 20 bytes before a RoCE packet's IPv4 header look like a GRH, and are not zero.
    pub junk_prefix: bool,
    /// The process may ask the subnet administrator.
    pub has_umad: bool,
    /// The host lists another device without a cable before it.
    pub has_uncabled_port: bool,
    /// *Unconfirmed:* that header's checksum is zero.
    pub zero_checksum: bool,
    /// *Unconfirmed:* arming does nothing while the last event has not been taken.
    pub ignores_early_arming: bool,
    /// *Unconfirmed:* a CQ's overrun also puts its queue pair in ERR.
    pub overrun_fails_queue: bool,
    /// *Unconfirmed:* unsignaled sends complete when they fail or are flushed.
    pub completes_unsignaled_failures: bool,
    /// *Unconfirmed:* a send over the MTU fails, and does not vanish with a success.
    pub oversize_send_fails: bool,
    /// *Unconfirmed:* in SQE, later sends are flushed, and do not wait.
    pub sqe_flushes: bool,
    /// *Unconfirmed:* in SQE, receives carry on.
    pub sqe_receives: bool,
    /// *Unconfirmed:* loopback blocking keeps a send from the port's other queues too.
    pub blocks_whole_port: bool,
}

impl Profile {
    /// ConnectX-4 and later.
    pub const MLX5: Profile = Profile {
        name: "mlx5",
        work_requests: 32_768,
        completions: 4_194_303,
        groups: 2_097_152,
        features: Self::MLX4.features.with(Feature::IgnoreOverrun).with(Feature::ThreadDomain),
        counts_out_of_buffer: true,
        ..Self::MLX4
    };

    /// ConnectX-3.
    pub const MLX4: Profile = Profile {
        name: "mlx4",
        work_requests: 16_351,
        completions: 4_194_303,
        groups: 8192,
        features: Self::RXE
            .features
            .with(Feature::BlockLoopback)
            .with(Feature::Timestamps)
            .with(Feature::Moderation),
        fires_on_arming: true,
        has_sqe: true,
        removal_fails_calls: true,
        link_loss_fails_queues: false,
        junk_prefix: true,
        oversize_send_fails: true,
        ..Self::RXE
    };

    /// The kernel's Soft-RoCE: it echoes, and never fires on arming.
    pub const RXE: Profile = Profile {
        name: "rxe",
        work_requests: 1_048_576,
        reported_work_requests: None,
        completions: 32_767,
        groups: 8192,
        features: Features::NONE
            .with(Feature::SingleThreaded)
            .with(Feature::Inline)
            .with(Feature::RelaxedOrdering),
        rounds_cqs_up: true,
        fires_on_arming: false,
        counts_out_of_buffer: false,
        has_sqe: false,
        link_loss_fails_queues: true,
        flap_moves_gid: false,
        removal_fails_calls: false,
        echoes_anyway: false,
        junk_prefix: false,
        has_umad: true,
        has_uncabled_port: false,
        zero_checksum: false,
        ignores_early_arming: false,
        overrun_fails_queue: true,
        completes_unsignaled_failures: true,
        oversize_send_fails: false,
        sqe_flushes: true,
        sqe_receives: true,
        blocks_whole_port: false,
    };

    /// No real adapter: wherever adapters differ, the behaviour that is hardest to handle.
    pub const STRICT: Profile = Profile {
        name: "strict",
        features: Self::MLX5.features.without(Feature::Timestamps).without(Feature::SingleThreaded),
        rounds_cqs_up: false,
        fires_on_arming: false,
        link_loss_fails_queues: true,
        flap_moves_gid: true,
        echoes_anyway: true,
        zero_checksum: true,
        ignores_early_arming: true,
        overrun_fails_queue: false,
        ..Self::MLX5
    };

    /// The named profiles.
    pub const ALL: &[Profile] = &[Self::MLX5, Self::MLX4, Self::RXE, Self::STRICT];
}

impl Default for Profile {
    fn default() -> Profile {
        Profile::MLX5
    }
}

/// The virtual time that a host's work takes. A packet's default is what `tests/mlx5/bench` gives
/// for the direct path, rounded up. The other defaults are assumptions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Costs {
    /// A poll, or a post of receives, whatever it moves.
    pub call: Duration,
    /// Each packet, from its poll to its repost.
    pub packet: Duration,
    /// A post of sends, or an arming: one write to the adapter.
    pub doorbell: Duration,
    /// From a doorbell until the adapter has fetched the packet and can send it. It takes no CPU.
    pub fetch: Duration,
    /// From an event to the sleeping thread's next instruction. It counts as CPU time.
    pub wake_up: Duration,
    /// Each call takes up to this much longer, at random, so that more happens between calls.
    pub noise: Duration,
}

impl Default for Costs {
    fn default() -> Costs {
        Costs {
            call: Duration::from_nanos(20),
            packet: Duration::from_nanos(50),
            doorbell: Duration::from_nanos(100),
            fetch: Duration::from_nanos(800),
            wake_up: Duration::from_micros(4),
            noise: Duration::ZERO,
        }
    }
}
