//! Gives one SM of the stand-in a defect, and counts the actions until a test catches it.

use std::time::Duration;

use clockwork_proto::Reply;
use gpu_health::{Test, WRONG_RESULT};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use stress_controller::policies::{HealthCheck, Level};

use crate::harness::{Worker, command, evict, infer, load};

/// An action's planned length on a card.
pub const ACTION: Duration = Duration::from_millis(30);
pub const STUCK_OPERAND: &str = "an operand bit is stuck";
pub const STUCK_RESULT: &str = "a result bit is stuck";
pub const ROUNDING: &str = "it rounds wrongly";
pub const FLUSH: &str = "it flushes subnormals";
pub const CELL: &str = "a cell on the chip is stuck";
const RARE: &str = "one result in a million is wrong";
const RANGES: [(u32, &str); 3] = [
    (8, "it misreads 1/2^8 of the values"),
    (16, "it misreads 1/2^16 of the values"),
    (20, "it misreads 1/2^20 of the values"),
];
const WORD: u64 = u32::MAX as u64;

/// The stand-in's name for it, its test, the bits of its left, right and added operands and of its
/// result, and the exponent of its left operand.
type Unit = (&'static str, Test, [u64; 4], u64);

const UNITS: [Unit; 18] = [
    ("bf16", Test::Bf16, [0xffff, 0xffff, WORD, WORD], 0x7f80),
    ("fp16", Test::Fp16, [0xffff, 0xffff, WORD, WORD], 0x7c00),
    // Its sums have only 13 bits of fraction.
    ("fp8", Test::Fp8, [0xff, 0xff, 0xffff_fc00, 0xffff_fc00], 0x78),
    ("tf32", Test::Tf32, [0xffff_e000, 0xffff_e000, WORD, WORD], 0x7f80_0000),
    ("fp32", Test::Fp32, [WORD; 4], 0x7f80_0000),
    ("fp64", Test::Fp64, [u64::MAX; 4], 0x7ff << 52),
    ("fp64-tensor", Test::Fp64Tensor, [u64::MAX; 4], 0x7ff << 52),
    ("int8", Test::Int8, [0xff, 0xff, WORD, WORD], 0),
    // Its result has no sign.
    ("exp", Test::Functions, [WORD, 0, 0, WORD >> 1], 0x7f80_0000),
    ("log", Test::Functions, [WORD, 0, 0, WORD], 0x7f80_0000),
    ("rsqrt", Test::Functions, [WORD, 0, 0, WORD], 0x7f80_0000),
    ("divide", Test::Functions, [WORD, WORD, 0, WORD], 0x7f80_0000),
    ("to-half", Test::Functions, [WORD, 0, 0, 0xffff], 0x7f80_0000),
    ("to-integer", Test::Functions, [WORD, 0, 0, WORD], 0x7f80_0000),
    ("to-float", Test::Functions, [WORD, 0, 0, WORD], 0),
    ("multiply", Test::Functions, [WORD, WORD, 0, WORD], 0),
    ("shuffle", Test::Functions, [0, 0x1f, 0, WORD], 0),
    ("atomic", Test::Functions, [WORD, WORD, 0, WORD], 0),
];
/// Each with its words.
const MEMORIES: [(&str, u32); 4] =
    [("shared", 1 << 14), ("registers", 216 * 128), ("l1", 1 << 15), ("l2", 1 << 20)];

#[derive(Clone, Debug)]
pub struct Defect {
    pub kind: &'static str,
    pub test: Test,
    /// As the stand-in reads it, without its SMs.
    pub spelling: String,
}

/// In the order of their tests.
pub fn all() -> Vec<Defect> {
    let (mut all, mut random) = (Vec::new(), Xoshiro256PlusPlus::seed_from_u64(1));
    for (unit, test, ports, exponent) in UNITS {
        let mut add =
            |kind, how: String| all.push(Defect { kind, test, spelling: format!("{unit} {how}") });
        for (port, bits) in ["left", "right", "addend", "result"].into_iter().zip(ports) {
            let kind = if port == "result" { STUCK_RESULT } else { STUCK_OPERAND };
            for bit in (0..64).map(|place| 1u64 << place).filter(|bit| bits & bit != 0) {
                [0, bit]
                    .into_iter()
                    .for_each(|value| add(kind, format!("{port} {bit:x} {value:x}")));
            }
        }
        if exponent != 0 || unit == "to-float" {
            add(ROUNDING, "rounding".into());
        }
        // A subnormal converts to the integer 0 in any case.
        if exponent != 0 && unit != "to-integer" {
            add(FLUSH, "flush".into());
        }
        add(RARE, format!("rare {:x}", 1_000_000));
        let width = ports[0].count_ones();
        for (bits, kind) in RANGES.into_iter().filter(|it| it.0 <= width && test != Test::Functions)
        {
            let mask = ports[0] & !(u64::MAX >> ports[0].leading_zeros() >> bits);
            let values = std::iter::repeat_with(|| random.random::<u64>() & mask);
            // An exponent of all ones is no finite number's.
            for value in
                values.filter(|value| exponent == 0 || value & exponent != exponent & mask).take(4)
            {
                add(kind, format!("range {mask:x} {value:x}"));
            }
        }
    }
    for (unit, words) in MEMORIES {
        for index in
            [0, words - 1].into_iter().chain([(); 14].map(|()| random.random_range(0..words)))
        {
            let bit = 1u32 << random.random_range(0..32);
            let spell = |value| format!("{unit} cell {bit:x} {value:x} {index}");
            all.extend([0, bit].map(|value| Defect {
                kind: CELL,
                test: Test::OnChip,
                spelling: spell(value),
            }));
        }
    }
    all
}

/// How many actions of that test a card makes at that level.
pub fn actions(level: Level, test: Test) -> u32 {
    let check = HealthCheck::new(level);
    let times = (0..).map(|count| count * ACTION).take_while(|&time| time < check.duration());
    times.filter(|&time| check.step_at(time) == test.model()).count() as u32
}

/// A card that has every unit. At its clock of 1 MHz, an action works each problem about once.
pub struct Card {
    worker: Worker,
    tests: Vec<Test>,
}

impl Card {
    pub fn new() -> Self {
        let mut command = command(&["--max-batch", "1", "--cache-pages", "1"]);
        command.env("STAND_IN_CAPABILITY", "100").env("STAND_IN_CUDA", "12080");
        command.env("STAND_IN_CLOCK_MHZ", "1").stderr(std::process::Stdio::null());
        Self { worker: Worker::start(1, command), tests: Vec::new() }
    }

    /// Makes it the one that is loaded, and gives its model.
    fn load(&mut self, test: Test) -> i32 {
        let model = |tests: &[Test]| 10 * tests.len() as i32;
        if self.tests.last() != Some(&test) {
            if !self.tests.is_empty() {
                self.worker.succeeds(evict(0, model(&self.tests)));
            }
            self.tests.push(test);
            self.worker.register(test.model(), model(&self.tests));
            self.worker.succeeds(load(0, model(&self.tests)));
        }
        model(&self.tests)
    }

    /// The number of the first action that fails, from 1, and its message.
    pub fn first_failure(&mut self, test: Test, actions: u32) -> Option<(u32, String)> {
        let model = self.load(test);
        (1..=actions).find_map(|number| {
            self.worker.send(infer(0, model, &[]));
            let Reply::Error(error) = self.worker.receive() else { return None };
            assert_eq!(error.status, WRONG_RESULT, "{error:?}");
            Some((number, error.message))
        })
    }

    /// How many actions it took to catch the defect, and to name that SM alone.
    pub fn catch(&mut self, defect: &Defect, sm: u32, actions: u32) -> Option<u32> {
        self.load(defect.test);
        // The L2 cache is no one SM's.
        let is_in_l2 = defect.spelling.starts_with("l2");
        let sms = if is_in_l2 { 0xf } else { 1 << sm };
        self.worker.plant(0, "defect", &format!("{sms} {}", defect.spelling));
        let failure = self.first_failure(defect.test, actions);
        self.worker.heal(0, "defect");
        let (number, message) = failure?;
        let place = if is_in_l2 { "of the L2 cache".into() } else { format!("on SM {sm}, in") };
        assert!(message.contains(&place), "{defect:?} on SM {sm}: {message}");
        Some(number)
    }
}
