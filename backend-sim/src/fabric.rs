//! The handle on a simulated world.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ib2roce_core::Time;

use crate::world::World;
use crate::{Host, Networks, Profile};

/// Two networks, their hosts and a virtual clock. Clones refer to the same one.
///
/// The same seed and the same calls give the same results on every machine.
#[derive(Clone)]
pub struct Fabric(Arc<Mutex<World>>);

impl Fabric {
    /// A fabric with no hosts, at time zero.
    pub fn new(networks: Networks, seed: u64) -> Fabric {
        Fabric(Arc::new(Mutex::new(World::new(networks, seed))))
    }

    /// Adds a host with an adapter on each network.
    ///
    /// # Panics
    /// With more than 32 hosts.
    pub fn add_host(&self, profile: Profile) -> Host {
        let id = self.world().add_host(profile);
        Host::new(self.clone(), id)
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.world().now.time()
    }

    /// Lets time pass.
    pub fn advance(&self, span: Duration) {
        let mut world = self.world();
        let until = world.now + span;
        world.advance(until);
    }

    /// The rules of verbs that have been broken, such as a send whose address handle was destroyed.
    pub fn violations(&self) -> Vec<String> {
        self.world().journal.violations.clone()
    }

    pub(crate) fn world(&self) -> MutexGuard<'_, World> {
        // Objects are still dropped while a failed test unwinds.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is(&self, other: &Fabric) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
