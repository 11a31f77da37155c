//! `stressctl history`, and what `compare` makes of counters and of a run that was cut short.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{support::*, trial_support::assert_has};

/// Ten nights of four cards, made from one check by `change`.
fn nights(folder: &Path, change: impl Fn(u64, &mut Value)) {
    let worker = worker(4, &[]);
    stressctl(folder, &format!("check --tests bf16 --workers {} --out one", worker.address()))
        .expect(0);
    for night in 1..=10 {
        let mut summary = read_json(folder.join("one/summary.json"));
        summary["started_at"] = json!(format!("2026-03-{night:02}T03:00:00Z"));
        change(night, &mut summary["gpus"]);
        // Named so that the order of the names is not that of the dates.
        let run = folder.join(format!("runs/march/{night}"));
        fs::create_dir_all(&run).unwrap();
        fs::write(run.join("summary.json"), summary.to_string()).unwrap();
    }
}

#[test]
fn wearing_cards_are_followed_wherever_they_move() {
    let folder = tempfile::tempdir().unwrap();
    nights(folder.path(), |night, gpus| {
        gpus[1]["rates"]["bf16"]["value"] = json!(800 - 10 * night);
        gpus[1]["worker"] = json!(if night < 6 { "old" } else { "new" });
        gpus[2]["facts"]["ecc_corrected"] = json!((night * 1_000_000).to_string());
        gpus[2]["facts"]["serial"] = json!("<b>\u{1b}");
    });
    let run = |line: &str| stressctl(folder.path(), line);
    fs::create_dir(folder.path().join("runs/torn")).unwrap();
    fs::write(folder.path().join("runs/torn/summary.json"), "{\"format\": 1, \"ver").unwrap();
    let stdout = run("history runs runs/march/3").expect(1).stdout;
    assert_has(
        &stdout,
        &[
            "4 cards in 10 runs, from 2026-03-01 to 2026-03-10",
            "new GPU 1 (serial SIM-0-1)",
            "which was old GPU 1 until 2026-03-05",
            "its bf16 fell from 780 to 710 TFLOP/s",
            "9,000,000 new corrected errors since 2026-03-01",
            "1 run left out as unreadable",
            "\n2 cards are wearing\n",
        ],
    );
    assert!(!stdout.contains("SIM-0-0") && !stdout.contains('\u{1b}'), "{stdout}");
    let page = fs::read_to_string(folder.path().join("history.html")).unwrap();
    assert!(
        page.matches("<svg").count() == 2 && page.contains("SIM-0-0") && page.contains("&lt;b&gt;")
    );

    assert_has(&run("history one").expect(0).stdout, &["no card is wearing"]);
    assert_has(&run("history absent").expect(2).stderr, &["cannot read \"absent\""]);
    assert_has(
        &run("history one --out one/report.html").expect(2).stderr,
        &["another file is there"],
    );
    let compared = run("compare runs/march/1 runs/march/6").expect(1).stdout;
    assert_has(&compared, &["wearing (1):", "5,000,000 new corrected errors"]);
}
