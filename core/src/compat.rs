//! Released names that have since changed. Each is re-exported at its old path.

use crate::stats::{DirectionStats, Outcomes};
use crate::timeline::TimelineEvent;
use crate::verbs::Verbs;
use crate::{Control, HealthIssue, LeaseState, Time};

// Not type aliases, through which `use Old::*` would fail.
pub use crate::stats::Outcomes as Fates;
pub use crate::timeline::TimelineEvent as Happening;
pub use crate::translate::Outcome as Fate;
pub use crate::{HealthIssue as Ailment, LeaseState as Duty};

#[doc(hidden)]
impl<V: Verbs> Control<V> {
    pub fn duty(&self, now: Time) -> LeaseState {
        self.lease_state(now)
    }

    pub fn ailments(&mut self, now: Time) -> Vec<HealthIssue> {
        self.health_issues(now)
    }

    pub fn poll_happening(&mut self) -> Option<TimelineEvent> {
        self.poll_timeline()
    }
}

#[doc(hidden)]
impl DirectionStats {
    pub fn fates(&self) -> Outcomes {
        self.outcomes()
    }
}
