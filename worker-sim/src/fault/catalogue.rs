//! The one table of faults, which serves the parser, the constructors and `--help`.

use super::Fault;

/// Name, kind, the keys that it takes besides `worker`, their defaults, and what it does.
type Entry = (&'static str, Kind, &'static str, &'static str, &'static str);

macro_rules! catalogue {
    ($($kind:ident $name:literal $constructor:ident($($by:ident)?) $keys:literal $defaults:literal $effect:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind {
            $($kind,)*
        }

        pub(super) const CATALOGUE: &[Entry] = &[$(($name, Kind::$kind, $keys, $defaults, $effect),)*];

        /// One constructor for each kind. `by` is a share: 0.3 is 30%.
        impl Fault {$(
            #[doc = concat!("`", $name, "`: ", $effect, ".\n\nIts keys are `worker ", $keys, "`.")]
            #[must_use]
            pub fn $constructor($($by: f64)?) -> Self {
                Self { spec: $name.into() }$(.with("by", $by))?
            }
        )*}
    };
}

catalogue! {
    Slow          "slow"           slow(by)         "gpu from for rate count action by"     "by=30%"           "device time is longer";
    SlowProfile   "slow-profile"   slow_profile(by) "gpu by"                                "by=30%"           "device time is longer, and so is the whole worker's profile";
    Drift         "drift"          drift(by)        "gpu from for action by time"           "by=50%,time=10s"  "device time rises by `by` over `time`, then stays";
    Throttle      "throttle"       throttle(by)     "gpu from for by"                       "by=30%"           "the clock falls, and Infers slow down with it";
    Interference  "interference"   interference(by) "gpu from for by"                       "by=30%"           "Infers are slower while a load is under way";
    Jitter        "jitter"         jitter(by)       "gpu from for action by"                "by=5%"            "device time varies evenly within plus or minus `by`";
    Leak          "leak"           leak(by)         "gpu from for rate count by"            "by=95%"           "each load loses 1% of the cache, until `by` of it is gone";
    Errors        "errors"         errors()         "gpu from for rate count action status" "rate=5%,status=2" "actions fail";
    Ecc           "ecc"            ecc()            "gpu from"                              "from=2s"          "the card reports an uncorrected ECC error";
    NoClock       "no-clock"       no_clock()       "gpu"                                   ""                 "Infer results carry a clock of 0";
    NoFacts       "no-facts"       no_facts()       "gpu"                                   ""                 "the card reports nothing of its health";
    FlipBit       "flip-bit"       flip_bit()       "gpu from for rate count"               "rate=1%"          "one bit of an output is flipped";
    ZeroOutput    "zero-output"    zero_output()    "gpu from for rate count"               ""                 "outputs are all zeros";
    NanOutput     "nan-output"     nan_output()     "gpu from for rate count"               ""                 "outputs are all NaN";
    EmptyOutput   "empty-output"   empty_output()   "gpu from for rate count"               ""                 "an Infer that is due an output returns none";
    ShortOutput   "short-output"   short_output()   "gpu from for rate count"               ""                 "an Infer's output is 4 bytes too short";
    WrongOutput   "wrong-output"   wrong_output()   "gpu from for rate count"               "rate=1%"          "an Infer returns the previous input's output";
    Hang          "hang"           hang()           "gpu from for action"                   ""                 "actions are never run or answered";
    Drop          "drop"           drop()           "gpu from for rate count action"        "rate=1%"          "actions run, and their results are lost";
    Delay         "delay"          delay()          "gpu from for rate count action time"   "rate=1%,time=1s"  "results are sent `time` late";
    Garbage       "garbage"        garbage()        "gpu from for rate count action"        "count=1"          "bytes that are no frame take a result's place";
    Duplicate     "duplicate"      duplicate()      "gpu from for rate count action"        "count=1"          "a result is sent twice";
    UnknownId     "unknown-id"     unknown_id()     "gpu from for rate count action"        "count=1"          "a result comes for an id that was never sent";
    WrongType     "wrong-type"     wrong_type()     "gpu from for rate count action"        "count=1"          "a result is of another action's type";
    WrongSize     "wrong-size"     wrong_size()     "gpu from for rate count"               "count=1"          "an Infer's output is 4 bytes too long";
    MissingGpu    "missing-gpu"    missing_gpu()    "gpu from for"                          "gpu=0"            "the worker's state leaves the GPU out";
    Disconnect    "disconnect"     disconnect()     "from for"                              "from=2s,for=0s"   "connections are closed, and new ones too while it lasts";
    Freeze        "freeze"         freeze()         "from for"                              ""                 "the worker neither reads nor answers";
    StopReading   "stop-reading"   stop_reading()   "from for"                              ""                 "the worker answers what it has, and reads no more";
    Skew          "skew"           skew()           "time"                                  "time=1h"          "the worker's clock is ahead (behind, with a minus sign)";
    ShuffleEquals "shuffle-equals" shuffle_equals() "gpu"                                   ""                 "waiting actions of equal `earliest` run in a random order";
    Xid           "xid"            xid()            "gpu from code"                         "code=79"          "the card reports that Xid";
    NeedsReset    "needs-reset"    needs_reset()    "gpu from"                              ""                 "the driver asks for a reset";
    RemapPending  "remap-pending"  remap_pending()  "gpu from"                              ""                 "a row of memory waits to be remapped";
    RemapFailed   "remap-failed"   remap_failed()   "gpu from"                              ""                 "a row of memory could not be remapped";
    SramErrors    "sram-errors"    sram_errors()    "gpu from"                              ""                 "SRAM errors are over their threshold";
    CorrectedErrors "corrected-errors" corrected_errors() "gpu from"                         ""                 "the card corrects 17,000 ECC errors a second";
    RetiredPages  "retired-pages"  retired_pages()  "gpu from"                              ""                 "the card has retired 63 pages of memory";
    RetirementPending "retirement-pending" retirement_pending() "gpu from"                  ""                 "a page of memory waits to be retired";
    SmallMemory   "small-memory"   small_memory()   "gpu"                                   ""                 "the card has half of its model's memory";
    MemoryHeld    "memory-held"    memory_held()    "gpu"                                   ""                 "the memory test finds only a twentieth of the memory free";
    Overheat      "overheat"       overheat()       "gpu from for"                          ""                 "the card reads 104 °C, and gives no reason to throttle";
    HotMemory     "hot-memory"     hot_memory()     "gpu from for"                          ""                 "its memory reads 115 °C";
    HwSlowdown    "hw-slowdown"    hw_slowdown()    "gpu from for"                          ""                 "the card reports hw_slowdown, at a steady clock";
    SilentThrottle "silent-throttle" silent_throttle(by) "gpu from for by"                  "by=30%"           "the clock falls as in `throttle`, and the card gives no reason";
    PowerCap      "power-cap"      power_cap()      "gpu from for"                          ""                 "the card reports sw_power_cap";
    NoFabric      "no-fabric"      no_fabric()      "gpu from for"                          ""                 "the card has not joined its NVSwitches";
    NvlinkErrors  "nvlink-errors"  nvlink_errors()  "gpu from"                              ""                 "NVLinks count 600 errors a minute";
    PowerBrake    "power-brake"    power_brake()    "gpu from for"                          ""                 "the card reports a power brake, at a steady clock";
    NarrowPcie    "narrow-pcie"    narrow_pcie()    "gpu from for"                          ""                 "the PCIe link reads x8 of x16";
    SlowPcie      "slow-pcie"      slow_pcie()      "gpu from for"                          ""                 "the PCIe link reads Gen1 under load too";
    PcieReplays   "pcie-replays"   pcie_replays()   "gpu from"                              ""                 "the PCIe link counts 600 replays a minute";
    NvlinkDown    "nvlink-down"    nvlink_down()    "gpu from for"                          ""                 "two NVLinks of six read as down";
    PowerLimit    "power-limit"    power_limit(by)  "gpu from for by"                       "by=30%"           "the power limit reads lower than its default";
    OtherDriver   "other-driver"   other_driver()   "gpu"                                   ""                 "the card reports another driver";
    OtherVbios    "other-vbios"    other_vbios()    "gpu"                                   ""                 "the card reports another VBIOS";
    EccOff        "ecc-off"        ecc_off()        "gpu"                                   ""                 "ECC is off, and no errors are counted";
    Lost          "lost"           lost()           "gpu from"                              "from=2s"          "the card drops out: it stays listed, and its actions fail";
    Busy          "busy"           busy(by)         "gpu from for by"                       "by=100%"          "another program uses the card, and device time is longer";
    SlowTest      "slow-test"      slow_test(by)    "gpu from for test by"                  "by=100%"          "a burn-in test takes longer; for nvlink, from its peers too";
    SkipTest      "skip-test"      skip_test()      "gpu test"                              ""                 "the card lacks a burn-in test";
    WrongResult   "wrong-result"   wrong_result()   "gpu from for rate count test"          "count=1"          "a burn-in test fails with status 200";
    OtherBits     "other-bits"     other_bits()     "gpu test"                              ""                 "the card's SMs agree on bits that like cards' do not";
    UnusedSm      "unused-sm"      unused_sm()      "gpu"                                   ""                 "one SM takes no part in the burn-in tests";
    LowPower      "low-power"      low_power(by)    "gpu from for by"                       "by=50%"           "the card draws less power, at the same speed";
    UntriedKernel "untried-kernel" untried_kernel() "gpu test"                              ""                 "an arithmetic test fails with status 201";
    HungTest      "hung-test"      hung_test()      "gpu from for rate count test"          ""                 "allreduce or network never ends, until its time limit";
    SlowUplink    "slow-uplink"    slow_uplink()    ""                                      ""                 "network has a quarter of its rate with workers that lack this fault";
    Sockets       "sockets"        sockets()        ""                                      ""                 "NCCL falls back to sockets, at a tenth of the rate";
    PortDown      "port-down"      port_down()      "gpu from for"                          ""                 "that GPU's port is down, and network goes round it at half the rate";
    SlowPort      "slow-port"      slow_port()      "gpu from for"                          ""                 "that GPU's port runs at 100 Gb/s of 400, and slows network";
    NarrowPort    "narrow-port"    narrow_port()    "gpu"                                   ""                 "the PCIe link of that GPU's port reads x8 of x16";
    PortErrors    "port-errors"    port_errors()    "gpu from"                              ""                 "that GPU's port counts 600 errors a minute";
    PortFlaps     "port-flaps"     port_flaps()     "gpu from"                              ""                 "that GPU's port counts a lost link every 5 s";
    Iommu         "iommu"          iommu()          ""                                      ""                 "the machine's IOMMU translates addresses";
    NoGpudirect   "no-gpudirect"   no_gpudirect()   ""                                      ""                 "the machine lacks GPUDirect RDMA";
}

#[cfg(feature = "cli")]
pub(crate) fn help() -> String {
    let mut text = String::from(
        "Faults, as KIND or KIND:key=value,...\n  \
         worker=N, gpu=N   where it strikes, from 0 (default: everywhere)\n  \
         from=T, for=T     when, from the worker's first connection (default: always)\n  \
         rate=P, count=N   the share of actions that it strikes, and how many at most\n  \
         action=A          only load, infer or evict\n  \
         test=NAME         only this burn-in test, such as bf16\n\n",
    );
    for (name, _, _, defaults, effect) in CATALOGUE {
        text += &format!("  {name:18} {defaults:17} {effect}\n");
    }
    text
}
