//! Real frames on the simulated fabric.

use ib2roce_backend_sim::Hazard;
use ib2roce_core::wire::{Frame, FrameError};
use proptest::prelude::*;

use super::*;

#[test]
fn a_corrupted_frame_is_on_the_wire_and_never_reaches_the_bridge() {
    let mut scenario = gentle(ms(10));
    scenario.wire = true;
    scenario.faults.extend(Side::BOTH.map(|side| (ms(0), Fault::Corruption(side, ms(10)))));
    let (mut good, mut bad_crcs, mut bad) = (0, 0, 0);
    let outcome = scenario.run_observed(&mut |observation| {
        if let Observation::Frame(_, side, bytes) = observation {
            let parsed = Frame::parse(scenario.networks[side].link_layer, bytes);
            *(if parsed.is_ok() { &mut good } else { &mut bad }) += 1;
            bad_crcs += u64::from(matches!(parsed, Err(FrameError::Checksum(_))));
        }
    });
    let outcome = outcome.unwrap();
    let [offered, delivered] =
        [|it: &DirectionOutcome| it.offered, |it: &DirectionOutcome| it.delivered]
            .map(|count| outcome.directions.0.iter().map(count).sum::<u64>());
    assert!(
        bad == outcome.hazards.count(Hazard::Corruption) && bad_crcs > 150,
        "{bad}, {bad_crcs}"
    );
    assert_eq!((good, delivered), (2 * offered, offered));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn wire_mode_and_fast_mode_agree(seed: u64, corrupted: bool) {
        let [fast, wire] = [false, true].map(|wire| {
            let mut scenario = Scenario::draw(seed);
            scenario.wire = wire;
            scenario.faults.extend(Side::BOTH.map(|side| (ms(0), Fault::Corruption(side, scenario.duration * corrupted.into()))));
            run(&scenario)
        });
        prop_assert_eq!((&fast.directions, fast.hazards, &fast.log), (&wire.directions, wire.hazards, &wire.log));
    }
}
