//! Which settings a reload changes, and which need a restart.

use crate::Settings;

impl Settings {
    /// Gives the settings that need a restart the values that they have in `running`. Returns the
    /// names of those that differed. For the `config`, `Control::reconfigure` does the same.
    pub fn keep_until_restart(&mut self, running: &Settings) -> Vec<&'static str> {
        // The pattern has no `..`, so a new field does not compile until it is in one of the lists.
        macro_rules! settings {
            (restart: $($fixed:ident $name:literal),*; reload: $($live:ident),*;) => {{
                let Settings { $($fixed,)* $($live: _,)* config: _, port } = self;
                // The config has it too, as the port for NAKs, and is the one to report it.
                *port = running.port;
                [$(($name, std::mem::replace($fixed, running.$fixed.clone()) != running.$fixed)),*]
            }};
        }
        let differs = settings! {
            restart: cpus "cpus", mode "debug or systemd", socket "socket", state_dir "state-dir",
                realtime "realtime", metrics "metrics", recorder "recorder";
            reload: log_level, pps_display, stat_interval, metrics_groups, send_rate, send_length,
                format, traffic_class, lane, protocol, feeds, origin_check, groups_per_qp, typed,
                warnings, departures, input;
        };
        differs.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
    }
}
