//! One side of the bridge: it hands each event to its part, and tells the others what follows.

use super::HealthIssue;
use super::administrator::Administrator;
use super::attachments::Attachments;
use super::audit::Audit;
use super::context::{AT_ONCE, Budget, Context};
use super::health::EgressHealth;
use super::join_errors::Failure;
use super::joins::{Due, Joins};
use super::ports::{Check, Port};
use super::queues::Queues;
use super::relay::Unicast;
use crate::forward::{Command, Fault};
use crate::verbs::{
    Errno, Event, Feature, GroupId, Inventory, LinkLayer, Path, PortChange, PortName, Verbs,
    VerbsError,
};
use crate::{Role, Side, Time};

/// Failures in a row that make an adapter unfit. Their back-offs add up to about half a second.
const ADAPTER_FAILURES: u32 = 7;

pub(super) struct SideControl<V: Verbs> {
    pub(super) side: Side,
    pub(super) port: Port,
    pub(super) queues: Queues<V>,
    pub(super) joins: Joins,
    pub(super) attachments: Attachments<V>,
    pub(super) administrator: Administrator,
    pub(super) unicast: Unicast,
    audit: Audit,
    egress: EgressHealth,
    /// The groups that a closing port has yet to leave.
    to_leave: Vec<GroupId>,
    /// The port for which the QPs' features were negotiated.
    features_of: PortName,
    /// Whether the port stays closed.
    stopping: bool,
}

impl<V: Verbs> SideControl<V> {
    pub(super) fn new(side: Side, port: Port, queues: Queues<V>) -> Self {
        SideControl {
            side,
            features_of: port.info.name.clone(),
            port,
            queues,
            joins: Joins::new(side),
            attachments: Attachments::new(side),
            administrator: Administrator::new(side),
            unicast: Unicast::new(side),
            audit: Audit::new(side),
            egress: EgressHealth::default(),
            to_leave: Vec::new(),
            stopping: false,
        }
    }

    fn link_layer(&self) -> LinkLayer {
        self.port.info.link_layer
    }

    /// Does a share of each part's work: first what tears down, then what builds up.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context<V>,
        budget: Budget<'_>,
        other: Option<&Self>,
    ) {
        for _ in budget.slice() {
            // Newest first, as librdmacm searches its list of joins.
            let Some(id) = self.to_leave.pop() else { break };
            self.leave(cx, id);
        }
        for (group, address) in self.queues.destroy_due(cx, budget) {
            self.attachments.take_back(group, address);
        }
        self.attachments.destroy_returned_ahs(budget);
        if self.port.is_closing()
            && self.to_leave.is_empty()
            && self.queues.are_all_destroyed()
            && self.attachments.all_ahs_returned()
        {
            self.port.finish_closing(cx);
        }

        if !self.stopping && self.port.open_if_due(cx, other.map(|it| &it.port.info.name)) {
            self.opened(cx, other);
        }
        let link_layer = self.link_layer();
        self.unicast.advance(cx, budget, self.port.binding().map(|it| (it.address, link_layer)));
        cx.lanes.update_rules(&cx.config);
        if self.port.is_open() {
            for lane in self.queues.create_due(cx, budget, &self.port.info.name) {
                cx.groups.members_of(lane).for_each(|id| self.attachments.revisit(id));
            }
            self.administrator.advance(cx, &self.joins);
            self.advance_joins(cx, budget);
        }
        self.attachments.advance(cx, budget, link_layer, &self.joins, &mut self.queues);
    }

    /// When each part has more to do.
    pub(super) fn deadlines(&self, cx: &Context<V>) -> [(Option<Time>, &'static str); 7] {
        let open = self.port.is_open();
        [
            (self.to_leave.last().map(|_| AT_ONCE), "leave more groups"),
            (self.port.deadline().filter(|_| !self.stopping), "open the port"),
            (self.unicast.deadline(cx.config.role), "serve the NAK endpoints"),
            (self.administrator.deadline(cx.now).filter(|_| open), "ask the subnet administrator"),
            (self.queues.deadline(cx, open), "replace a QP"),
            (self.joins.deadline().filter(|_| open), "start or time out a join"),
            (self.attachments.deadline(), "attach groups"),
        ]
    }

    pub(super) fn handle(&mut self, cx: &mut Context<V>, event: Event, other: Option<&Self>) {
        match event {
            // A port that is closing leaves its groups whatever becomes of them.
            Event::Joined(..) | Event::JoinFailed(..) | Event::MemberRecord(..)
                if !self.port.is_open() => {}
            Event::Joined(id, path) => self.joined(cx, id, path),
            Event::JoinFailed(id, errno) => {
                if self.joins.is_pending(id) || self.joins.path(id).is_some() {
                    self.rejoin(cx, id, self.explain(cx, id, errno));
                }
            }
            Event::MemberRecord(id, record) => {
                let other_mtu = other.and_then(|it| it.administrator.assumed_mtu(&cx.config));
                if let Some(path) = self.joins.path(id)
                    && let Err(failure) = self.administrator.answer(cx, id, path, record, other_mtu)
                {
                    self.rejoin(cx, id, failure);
                }
            }
            Event::QueueFailed(number, fault) => {
                self.queues.retire_numbered(cx, number, Fault::Event(fault));
            }
            Event::DeviceLost => self.reset(cx, "the device failed or is being removed".into()),
            Event::Port(change @ PortChange::HardwareAddress) => self.reset(cx, change.to_string()),
            Event::Port(change) => {
                // Memberships that it voided have events of their own. The rest shows in an audit.
                cx.log.info("port event", self.side, change.to_string());
                self.port.went_down |= change == PortChange::Down;
                self.joins.reset_backoffs(cx.now, &mut cx.backoff);
            }
            Event::Resolved(endpoint, number) => self.unicast.resolved(cx, endpoint, number),
            Event::Unreachable(endpoint, errno) => self.unicast.lookup_failed(cx, endpoint, errno),
            Event::Unknown(code) => {
                let text = format!("ignoring the unknown event {code}");
                cx.log.warn("unknown event", self.side, text);
            }
        }
    }

    fn advance_joins(&mut self, cx: &mut Context<V>, budget: Budget<'_>) {
        for _ in budget.slice() {
            match self.joins.next_due(cx.now) {
                None => break,
                Some(Due::TimedOut(id)) => self.rejoin(cx, id, Failure::new("no answer came")),
                Some(Due::Join(id)) => match self.joins.join(cx, id, self.link_layer()) {
                    Ok(()) => {}
                    // The subnet manager has not seen it, so it is no refusal.
                    Err(VerbsError::Os { errno, .. }) => {
                        self.rejoin(cx, id, Failure::new(self.explain(cx, id, errno).cause));
                    }
                    Err(error) => self.rejoin(cx, id, Failure::new(error)),
                },
            }
        }
    }

    fn explain(&self, cx: &Context<V>, id: GroupId, errno: Errno) -> Failure {
        let silent = self.administrator.is_silent();
        Failure::of_errno(errno, &cx.groups[id].group, self.side, self.link_layer(), silent)
    }

    fn joined(&mut self, cx: &mut Context<V>, id: GroupId, path: Path) {
        if !self.joins.is_pending(id) {
            return;
        } else if let Err(cause) = self.joins.granted(cx, id, self.link_layer(), path) {
            return self.rejoin(cx, id, Failure::new(cause));
        }
        self.port.keep_partition();
        if self.link_layer() == LinkLayer::InfiniBand && cx.config.role == Role::Bridge {
            self.administrator.watch(id, cx.groups[id].group.membership(self.side));
        }
        self.attachments.revisit(id);
    }

    fn rejoin(&mut self, cx: &mut Context<V>, id: GroupId, failure: Failure) {
        self.leave(cx, id);
        self.joins.retry(cx, id, failure);
    }

    /// Ends a membership, in whatever state it is.
    pub(super) fn leave(&mut self, cx: &mut Context<V>, id: GroupId) {
        if self.attachments.withdraw(cx, id)
            && let Some(path) = self.joins.path(id)
        {
            self.queues.detach(cx, cx.groups[id].lane, path);
        }
        self.administrator.forget(cx, id);
        self.joins.leave(cx, id);
    }

    /// Takes back a QP that `lane` has given up. Its groups stay joined.
    pub(super) fn qp_returned(
        &mut self,
        cx: &mut Context<V>,
        lane: usize,
        queue: Box<V::Queue>,
        fault: Fault,
    ) {
        let attached =
            cx.groups.members_of(lane).filter(|&id| self.attachments.take_out_of_service(id));
        let attached = attached.filter_map(|id| self.joins.path(id)).collect();
        self.queues.take_back(cx, lane, queue, fault, attached);
    }

    /// Starts the other parts on a port that has just been opened.
    pub(super) fn opened(&mut self, cx: &mut Context<V>, other: Option<&Self>) {
        if self.features_of != self.port.info.name {
            self.features_of = self.port.info.name.clone();
            self.queues.spec.features = cx.config.features();
        }
        self.audit.restart(cx);
        self.joins.reset_backoffs(cx.now, &mut cx.backoff);
        cx.groups.present().for_each(|id| self.joins.begin(id, cx.now));
        self.publish_binding(cx, other);
    }

    /// Has the lanes filter by the port's address, subnets and MTU as they are now.
    fn publish_binding(&mut self, cx: &mut Context<V>, other: Option<&Self>) {
        let Some(binding) = self.port.binding() else { return };
        let rules = cx.lanes.edit_port(self.side);
        rules.link_layer = self.link_layer();
        rules.gid = binding.gid;
        rules.subnets = binding.subnets.clone();
        self.administrator.set_port_mtu(cx, Some(binding.mtu));
        let mtu = |it: &Self| Some((it.administrator.assumed_mtu(&cx.config)?, it.side));
        if let Some((own, other)) = mtu(self).zip(other.and_then(mtu))
            && own.0 != other.0
        {
            let (mtu, side) = own.min(other);
            let text = format!(
                "the MTUs differ: packets for {side} of over {mtu} bytes are dropped as too_big"
            );
            cx.log.warn("mtu", None, text);
        }
    }

    /// Closes an open port, to open it again as soon as it is usable.
    fn reset(&mut self, cx: &mut Context<V>, cause: String) {
        if self.port.is_open() {
            let text = format!("closing the port until it is usable: {cause}");
            cx.log.warn("reset", self.side, text);
            cx.stats.ports[self.side].resets.add(1);
            self.close(cx, cause);
        }
    }

    pub(super) fn stop(&mut self, cx: &mut Context<V>) {
        self.stopping = true;
        if self.port.is_open() {
            self.close(cx, String::new());
        }
    }

    fn close(&mut self, cx: &mut Context<V>, cause: String) {
        self.audit.read_out_of_buffer(cx);
        self.port.begin_closing(cause);
        self.unicast.close(cx);
        self.administrator.set_port_mtu(cx, None);
        (0..cx.config.lanes).for_each(|lane| self.queues.retire(cx, lane, Fault::PortClosed));
        self.to_leave = cx.groups.members().map(|(id, _)| id).collect();
    }

    pub(super) fn audit_counters(&mut self, cx: &mut Context<V>) {
        let open = self.port.is_open();
        let lost = if open { self.audit.read_out_of_buffer(cx) } else { 0 };
        if self.queues.spec.features.has(Feature::IgnoreOverrun) {
            self.queues.query_next(cx);
            let suspects = self.audit.suspect_cq_overrun(cx, lost);
            for (lane, count) in suspects.into_iter().flatten().enumerate() {
                if self.queues.is_live(lane) {
                    cx.lanes[lane].send(Command::RetireIfSilent(self.side, count));
                }
            }
        }
        self.audit.log_packets(cx);
        if open {
            self.egress.audit(cx, self.side);
        }
        if open && self.link_layer() == LinkLayer::Ethernet && cx.config.role == Role::Bridge {
            self.audit.log_roce_silence(cx);
        }
    }

    pub(super) fn audit_port(
        &mut self,
        cx: &mut Context<V>,
        inventory: &Inventory,
        other: Option<&Self>,
    ) {
        match self.port.check(cx, inventory) {
            Check::Unchanged => {}
            Check::NewFilters => self.publish_binding(cx, other),
            Check::Unusable(cause) => self.reset(cx, cause),
        }
    }

    /// A hung worker sends nothing, which says nothing about the egress.
    pub(super) fn health_issues(
        &mut self,
        cx: &Context<V>,
        now: Time,
        worker_hung: bool,
    ) -> impl Iterator<Item = HealthIssue> + use<V> {
        let side = self.side;
        let blocked = self.egress.blocked_for(&cx.stats, side, now).filter(|_| !worker_hung);
        let missing = cx.config.groups.len().saturating_sub(self.attachments.count_in_service());
        let worst = if !self.port.is_open() {
            Some(HealthIssue::PortDown(side))
        } else if let Some(span) = blocked {
            Some(HealthIssue::EgressBlocked(side, span))
        } else if self.queues.failures().max(self.attachments.failures()) >= ADAPTER_FAILURES {
            Some(HealthIssue::AdapterRefuses(side))
        } else {
            (missing > 0).then_some(HealthIssue::NotJoined(side, missing))
        };
        let down = self.port.binding().is_some_and(|binding| binding.interface_down);
        let partition = self.port.partition.health_issues(side, self.port.is_open(), now);
        [worst, down.then_some(HealthIssue::InterfaceDown(side))]
            .into_iter()
            .chain(partition)
            .flatten()
    }
}
