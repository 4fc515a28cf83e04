//! rdma_cm and the subnet manager: joins, and how they are refused and forgotten.

use std::time::Duration;

use ib2roce_core::verbs::{
    Errno, Event, GroupId, JoinTarget, Lid, LinkLayer, MemberRecord, Membership, Path, Qpn,
    VerbsError,
};
use ib2roce_core::wire::{Deth, Gid};
use rand::RngExt;

use super::adapter::{Adapter, Member};
use super::device::os;
use super::{AdapterId, Span, Timer, World};
use crate::Hazard;

const KERNEL_TIMEOUT: Duration = Duration::from_secs(3);
/// `IBV_RATE_100_GBPS`.
const EDR: u8 = 16;

impl Adapter {
    fn member(&mut self, group: GroupId, serial: u64) -> Option<&mut Member> {
        self.opening.as_mut()?.members.get_mut(&group).filter(|member| member.serial == serial)
    }

    /// Makes a membership invalid. Attachments stay, with their old MLID.
    pub(super) fn void(&mut self, group: GroupId) -> Option<Gid> {
        let member = self.opening.as_mut()?.members.get_mut(&group).filter(|member| member.live)?;
        member.live = false;
        let state = self.groups.get_mut(&member.gid)?;
        state.members -= 1;
        state.full_members -= u32::from(member.full);
        Some(member.gid)
    }

    pub(super) fn live_members(&self) -> Vec<GroupId> {
        let members = self.opening.iter().flat_map(|opening| &opening.members);
        members.filter(|(_, member)| member.live).map(|(&group, _)| group).collect()
    }
}

impl World {
    pub(super) fn is_infiniband(&self, adapter: AdapterId) -> bool {
        self.networks[adapter.side()].link_layer == LinkLayer::InfiniBand
    }

    pub(crate) fn join(
        &mut self,
        id: AdapterId,
        group: GroupId,
        target: JoinTarget,
        membership: Membership,
    ) -> Result<(), VerbsError> {
        const CALL: &str = "rdma_join_multicast_ex";
        self.attempt_on(id, CALL)?;
        let infiniband = self.is_infiniband(id);
        let gid = match target {
            JoinTarget::Ip(address) if address.is_multicast() && infiniband => {
                Gid((0xff12_4001_ffff << 80 | u128::from(address.to_bits() & 0x0fff_ffff))
                    .to_be_bytes())
            }
            JoinTarget::Ip(address) if address.is_multicast() => {
                let mut gid = Gid::from(address);
                if self.networks[id.side()].joins_over_roce_v1 {
                    gid.0[..2].copy_from_slice(&[0xff, 0x0e]);
                }
                gid
            }
            JoinTarget::Mgid(gid) if gid.0[0] == 0xff && infiniband => gid,
            _ => return Err(os(CALL, Errno::INVALID)),
        };
        let serial = self.next_serial();
        let adapter = &mut self.adapters[id];
        let no_broadcast_group = self.now < adapter.interface_down.max(adapter.out_of_partition);
        if infiniband && (adapter.down.is_some() || no_broadcast_group) {
            return Err(os(CALL, Errno::NO_ADDRESS));
        }
        let opening =
            adapter.opening.as_mut().filter(|opening| !opening.members.contains_key(&group));
        let members =
            &mut opening.ok_or(VerbsError::Misuse("the group is joined already"))?.members;
        members.insert(
            group,
            Member { gid, full: membership == Membership::Full, serial, live: false },
        );
        adapter.counters.joins += 1;
        let micros = if infiniband { self.rng.random_range(50..400) } else { 10 };
        self.schedule(self.now + Span(micros * 1_000_000), Timer::Join(id, group, serial));
        Ok(())
    }

    pub(super) fn answer_join(&mut self, id: AdapterId, group: GroupId, serial: u64) {
        let now = self.now;
        let infiniband = self.is_infiniband(id);
        let adapter = &mut self.adapters[id];
        let network_state = &mut self.network_state[id.side()];
        let up = adapter.is_up();
        let gid_index = adapter.gid_index;
        let Some(member) = adapter.member(group, serial) else { return };
        let gid = member.gid;
        let refusal = if !infiniband {
            None
        } else if now < network_state.joins_vanish {
            return self.journal.hazards.note(Hazard::LostJoin);
        } else if now < network_state.joins_time_out || !up {
            return self.schedule(now + KERNEL_TIMEOUT, Timer::JoinTimeout(id, group, serial));
        } else if now < network_state.manager_away {
            Some(Errno::AGAIN)
        } else if now < network_state.manager_ended {
            Some(Errno::INVALID)
        } else {
            network_state
                .refused
                .iter()
                .any(|&(refused, until)| refused == gid && now < until)
                .then_some(Errno::INVALID)
        };
        if let Some(errno) = refusal {
            self.journal.hazards.note(Hazard::RefusedJoin);
            return adapter.raise(Event::JoinFailed(group, errno), &mut self.journal);
        }
        let mut path = Path::default();
        path.gid = gid;
        path.qpn = Qpn::MULTICAST;
        path.qkey = Deth::UDP_QKEY;
        path.gid_index = gid_index;
        path.hop_limit = self.networks[id.side()].hop_limit;
        if infiniband {
            path.static_rate = EDR;
            path.lid = *network_state.mlids.entry(gid).or_insert_with(|| {
                network_state.mlids_issued = (network_state.mlids_issued + 1) % 0x3fff;
                Lid(0xc000 + network_state.mlids_issued)
            });
        }
        member.live = true;
        let full = member.full;
        let state = adapter.groups.entry(gid).or_default();
        state.members += 1;
        state.full_members += u32::from(full);
        state.lid = path.lid;
        adapter.raise(Event::Joined(group, path), &mut self.journal);
    }

    pub(crate) fn query_membership(
        &mut self,
        id: AdapterId,
        group: GroupId,
    ) -> Result<(), VerbsError> {
        let adapter = &self.adapters[id];
        if !adapter.profile.has_umad || !self.is_infiniband(id) {
            return Err(os("/dev/infiniband/umad*", Errno(13)));
        }
        let member = adapter.opening.as_ref().and_then(|opening| opening.members.get(&group));
        let serial = member.ok_or(VerbsError::Misuse("the group is not joined"))?.serial;
        self.schedule(self.now + Duration::from_micros(100), Timer::Query(id, group, serial));
        Ok(())
    }

    pub(super) fn answer_query(&mut self, id: AdapterId, group: GroupId, serial: u64) {
        let adapter = &mut self.adapters[id];
        let network_state = &self.network_state[id.side()];
        let away = network_state
            .manager_away
            .max(network_state.manager_ended)
            .max(network_state.joins_time_out);
        let answers = self.now >= away && adapter.is_up();
        let Some(&mut Member { gid, live, .. }) = adapter.member(group, serial) else { return };
        let record = match network_state.mlids.get(&gid).filter(|_| live) {
            _ if !answers => MemberRecord::NoAnswer,
            Some(&lid) => {
                let mtu = self.networks[id.side()].group_mtu.unwrap_or(adapter.mtu);
                MemberRecord::Member { lid, mtu }
            }
            None => MemberRecord::Absent,
        };
        adapter.raise(Event::MemberRecord(group, record), &mut self.journal);
    }

    pub(super) fn time_out_join(&mut self, id: AdapterId, group: GroupId, serial: u64) {
        if self.adapters[id].member(group, serial).is_some() {
            self.journal.hazards.note(Hazard::TimedOutJoin);
            self.adapters[id].raise(Event::JoinFailed(group, Errno::TIMED_OUT), &mut self.journal);
        }
    }

    pub(crate) fn leave(&mut self, id: AdapterId, group: GroupId) -> Result<(), VerbsError> {
        let adapter = &mut self.adapters[id];
        adapter.void(group);
        let opening = adapter.opening.as_mut().ok_or(VerbsError::Misuse("the side is not open"))?;
        opening.members.remove(&group).ok_or(VerbsError::Misuse("the group is not joined"))?;
        opening.events.retain(|event| match *event {
            Event::Joined(about, _)
            | Event::JoinFailed(about, _)
            | Event::MemberRecord(about, _) => about != group,
            _ => true,
        });
        if adapter.removed.is_some() { Err(os("rdma_leave_multicast", Errno::IO)) } else { Ok(()) }
    }

    /// Forgets the groups that nobody uses any more, as a fabric that runs for days must.
    pub(crate) fn remove_unused_groups(&mut self) {
        for adapter in &mut self.adapters {
            adapter.groups.retain(|_, group| group.members > 0 || !group.attached.is_empty());
        }
        let used = |gid: &Gid| self.adapters.iter().any(|it| it.groups.contains_key(gid));
        for network_state in &mut self.network_state.0 {
            network_state.mlids.retain(|gid, _| used(gid));
            network_state.refused.retain(|&(_, until)| self.now < until);
        }
    }

    /// Invalidates one membership, with an event. Returns its GID.
    pub(super) fn forget(&mut self, id: AdapterId, group: GroupId) -> Option<Gid> {
        let gid = self.adapters[id].void(group)?;
        self.adapters[id].raise(Event::JoinFailed(group, Errno::NETWORK_RESET), &mut self.journal);
        Some(gid)
    }

    /// Invalidates every membership of an InfiniBand port. RoCE's are local, and stay valid.
    pub(super) fn forget_all(&mut self, id: AdapterId) {
        if self.is_infiniband(id) {
            self.adapters[id]
                .live_members()
                .into_iter()
                .for_each(|group| _ = self.forget(id, group));
        }
    }
}
