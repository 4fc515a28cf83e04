//! The property of the flight recorder's reader.

use std::time::Duration;

use ib2roce_recorder::{Question, Recording, Report, Subject};

const STORED: [&[u8]; 2] =
    [include_bytes!("../../stored/recorder-1.rec"), include_bytes!("../../stored/recorder-2.rec")];
const HEADER_BYTES: usize = 256;

/// Any file is refused, or reported on in valid JSON and in text without control characters.
///
/// Checksums would stop nearly every mutation. So the input is also tried as the entries of one
/// sound frame, behind a sound header of each version.
pub fn recorder(input: &[u8]) {
    Recording::parse(input).iter().for_each(report);
    for stored in STORED {
        report(&Recording::parse(&recording_of(stored, input)).expect("the header is whole"));
    }
}

/// A file with the header of `stored`, and one sound frame with `input` as its entries.
pub fn recording_of(stored: &[u8], input: &[u8]) -> Vec<u8> {
    let mut file = stored[..HEADER_BYTES].to_vec();
    let started = Recording::parse(&file).expect("the header is whole").started();
    file.extend((input.len() as u32).to_le_bytes());
    file.extend(crc32fast::hash(input).to_le_bytes());
    file.extend(0_u64.to_le_bytes());
    file.extend((started + Duration::from_secs(20)).0.to_le_bytes());
    file.extend(crc32fast::hash(&file[HEADER_BYTES..]).to_le_bytes());
    file.extend(input);
    file.resize(stored.len(), 0);
    file
}

fn report(recording: &Recording) {
    for question in [
        Question::Incidents(None),
        Question::Around(recording.started(), Duration::from_secs(10)),
        Question::Around(recording.ended(), Duration::MAX),
    ] {
        let about = |subject| Report::about(recording, question, &subject).ok();
        let subjects = [Subject::Feed("prices".into()), Subject::Group([239, 1, 0, 0].into())];
        for report in
            subjects.into_iter().filter_map(about).chain([Report::new(recording, question)])
        {
            assert!(report.to_string().chars().all(|c| c == '\n' || !c.is_control()));
            assert!(serde_json::to_value(&report).expect("it is JSON")["incidents"].is_array());
        }
    }
}
