//! The property of console commands.

use std::time::Duration;

use ib2roce_console::Effect;

use crate::desk::Desk;

/// Each line is answered without control characters, in valid JSON if that is asked for. One that
/// fails or only reports changes nothing, and the bridge ends up with every group that it was given.
pub fn console(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let lines = text.split('\n').take(32);
    // Starting a bridge costs a thousand times what parsing does.
    if !lines.clone().any(|line| matches!(ib2roce_console::parse(line, &[]), Ok(Some(_)))) {
        return;
    }
    let mut desk = Desk::new("multicast 239.1.0.0\n");
    for (line, json) in lines.zip([false, true].into_iter().cycle()) {
        let before = desk.trio.control().config().clone();
        let answer = desk.execute(line, json);
        assert!(answer.body.chars().all(|c| c == '\n' || !c.is_control()), "{:?}", answer.body);
        if json {
            let value: serde_json::Value = serde_json::from_str(&answer.body).expect("it is JSON");
            assert_eq!(value.get("error").is_none(), answer.ok);
        }
        assert_eq!(desk.trio.control().config().groups, desk.console.settings().config.groups);
        assert!(answer.effect == Effect::Changed || *desk.trio.control().config() == before);
    }
    desk.trio.pass(Duration::from_millis(20));
    assert!(desk.trio.control().is_ready(), "{:#?}", desk.trio.bridge.log);
}
