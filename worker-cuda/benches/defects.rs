//! Prints how many of the stand-in's defects each level of a check catches, and how soon.

#[allow(dead_code)]
#[path = "../tests/on_stand_in/defects.rs"]
mod defects;
#[allow(dead_code)]
#[path = "../tests/on_stand_in/harness.rs"]
mod harness;

use std::{collections::BTreeMap, process::ExitCode};

use stress_controller::policies::Level;

use crate::defects::{ACTION, Card, actions};

const LEVELS: [Level; 3] = [Level::Quick, Level::Standard, Level::Long];
const SOUND_ACTIONS: u32 = 500;

#[derive(Default)]
struct Row {
    planted: u32,
    caught: [u32; LEVELS.len()],
    actions: Vec<u32>,
}

fn main() -> ExitCode {
    let (mut card, mut rows) = (Card::new(), BTreeMap::<_, Row>::new());
    let (mut sound_actions, mut has_alarm) = (0, false);
    for of_test in defects::all().chunk_by(|a, b| a.test == b.test) {
        let test = of_test[0].test;
        let limits = LEVELS.map(|level| actions(level, test));
        for (defect, sm) in of_test.iter().zip((0..4).cycle()) {
            let (number, row) =
                (card.catch(defect, sm, limits[2]), rows.entry(defect.kind).or_default());
            row.planted += 1;
            row.actions.extend(number);
            for (caught, limit) in row.caught.iter_mut().zip(limits) {
                *caught += u32::from(number.is_some_and(|number| number <= limit));
            }
            if number.is_none_or(|number| number > limits[0]) {
                eprintln!("quick misses {}, which took {number:?} actions", defect.spelling);
            }
        }
        sound_actions += SOUND_ACTIONS;
        if let Some((_, message)) = card.first_failure(test, SOUND_ACTIONS) {
            eprintln!("a sound card failed: {message}");
            has_alarm = true;
        }
    }

    println!("| defect | planted | quick | standard | long | median | slowest |");
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    for (kind, Row { planted, caught: [quick, standard, long], mut actions }) in rows {
        actions.sort();
        let time = |number: Option<&u32>| {
            number.map_or("-".into(), |&it| format!("{:.2} s", (it * ACTION).as_secs_f64()))
        };
        let (median, slowest) = (time(actions.get(actions.len() / 2)), time(actions.last()));
        println!("| {kind} | {planted} | {quick} | {standard} | {long} | {median} | {slowest} |");
    }
    println!(
        "A sound card {} in {sound_actions} actions.",
        if has_alarm { "FAILED" } else { "raised no alarm" }
    );
    u8::from(has_alarm).into()
}
