//! Random scenarios. `ib2roce sim --soak` runs many more of the same kind.

use proptest::prelude::*;

use super::*;

#[test]
fn the_first_seeds_of_the_soak_pass() {
    for seed in 1..=200 {
        let outcome = Scenario::draw(seed).run().unwrap_or_else(|failure| {
            panic!("seed {seed} failed {failure}\nReplay it with: ib2roce sim --soak 1 --seed {seed} --trace")
        });
        for it in &outcome.directions.0 {
            let unseen = it.unreached + it.ring_full + it.lost_with_queue;
            assert_eq!(it.offered + it.echoes, unseen + it.fates.total(), "seed {seed}");
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 1..=10 {
        let [first, second] = [(); 2].map(|()| run(&Scenario::draw(seed)));
        assert_eq!(
            (&first.log, &first.directions, first.hazards),
            (&second.log, &second.directions, second.hazards)
        );
    }
}

/// The faults that a soak can draw, as a menu from which a failing case can be cut down.
fn any_fault() -> impl Strategy<Value = Fault> {
    let mut menu: Vec<_> =
        (1..200).flat_map(|seed| Scenario::draw(seed).faults).map(|(_, fault)| fault).collect();
    menu.sort_by_key(Fault::duration);
    prop::sample::select(menu)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    /// A failure shrinks to the fewest faults, groups and packets that still cause it.
    #[test]
    fn any_faults_heal(
        faults in prop::collection::vec((0..2000_u64, any_fault()), 0..8),
        profile in prop::sample::select(ib2roce_backend_sim::Profile::ALL),
        poll in prop::sample::select(&[PollMode::Event, PollMode::Adaptive, PollMode::Busy][..]),
        (groups, lanes, ring, batch) in (1..10_u16, 1..3_usize, 8..100_u32, 1..40_usize),
        thousands in 1..2000_u64,
    ) {
        let mut scenario = gentle(ms(2));
        (scenario.profile, scenario.loads) = (profile, PerSide([packets(1000 * thousands); 2]));
        scenario.faults = faults.into_iter().map(|(at, fault)| (us(at), fault)).collect();
        let config = &mut scenario.config;
        (config.groups, config.lanes, config.poll) = (Scenario::groups(groups), lanes, poll);
        (config.buffers, config.batch) = (Some(2 * lanes as u32 * ring), batch);
        prop_assert_eq!(scenario.run().err(), None);
    }
}
