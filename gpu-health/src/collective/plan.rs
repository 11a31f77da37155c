//! Decides from the evidence so far which groups run next, and turns their replies into evidence.

use std::collections::{BTreeSet, HashMap};

use super::{
    MAX_CARDS, Measured, Reply,
    blame::Blame,
    nodes::{LikeNodes, Node},
    pairing::pairs,
};
use crate::{
    Evidence, Facts, Fleet, Level, Standard, Test,
    evidence::{Collectives, Left, Trial, With},
    facts::{Switch, TestState},
    text::printable,
};

/// Rounds with one card of each node. Few machines have more rails.
const MOST_RAIL_ROUNDS: usize = 16;
/// A node that cannot get through on this many is cut off as a whole.
const MOST_DEAD_RAILS: usize = 3;
const TEXT_CHARS: usize = 300;
const NAME_CHARS: usize = 64;

/// Nodes that run one all-reduce together.
#[derive(Clone, Debug)]
pub struct Group {
    /// Which test that is.
    pub test: Test,
    /// Each worker, with its cards that take part.
    pub members: Vec<(String, Vec<u32>)>,
    stage: Stage,
}

impl Group {
    /// Whether it is a whole fleet, which takes longer to connect.
    pub fn is_fleet(&self) -> bool {
        self.stage == Stage::Fleet
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Nodes,
    Pairs,
    Rails,
    Fleet,
    Over,
}

/// Takes a fleet through `allreduce` and `network`, one round of disjoint groups at a time.
#[derive(Debug)]
pub struct Planner {
    standard: Standard,
    /// One card stands for each node.
    fleet: Fleet,
    places: HashMap<String, usize>,
    stage: Stage,
    round: usize,
}

impl Planner {
    /// The standard says which tests to run. The baseline's cards count as peers.
    pub fn new(standard: Standard, baseline: Vec<Evidence>) -> Self {
        let fleet = Fleet { baseline, ..Default::default() };
        Self { standard, fleet, places: HashMap::new(), stage: Stage::Nodes, round: 0 }
    }

    /// Adds a node before the first round. `cards` are all of its worker's, in order, each with its
    /// number, its facts and whether it can be given work.
    pub fn add(&mut self, worker: &str, cards: Vec<(u32, Facts, bool)>) {
        let mut node =
            Evidence { worker: worker.into(), machine_gpus: cards.len(), ..Default::default() };
        for test in self.standard.tests().filter(|test| test.is_collective()) {
            let takes_part = |(_, facts, is_usable): &&(u32, Facts, bool)| {
                let is_whole = facts.mig_mode != Some(Switch::On);
                *is_usable && is_whole && matches!(facts.tests.get(&test), Some(TestState::Work(_)))
            };
            let gpus =
                Vec::from_iter(cards.iter().filter(takes_part).map(|it| it.0).take(MAX_CARDS));
            if gpus.len() > usize::from(test == Test::Allreduce) {
                node.collectives.insert(test, Collectives { gpus, ..Default::default() });
            }
        }
        // The first card has the machine's ports.
        let own = cards.iter().position(|it| it.2).filter(|&place| place > 0);
        for place in [0].into_iter().chain(own).filter(|&place| place < cards.len()) {
            node.read(cards[place].1.clone(), Default::default());
        }
        self.places.insert(worker.into(), self.fleet.cards.len());
        self.fleet.cards.push(node);
    }

    /// Each node's worker, and what it has done in each test.
    pub fn evidence(&self) -> impl Iterator<Item = (&str, Test, &Collectives)> {
        self.fleet.cards.iter().flat_map(|node| {
            node.collectives.iter().map(|(&test, seen)| (&*node.worker, test, seen))
        })
    }

    /// The next round's groups, or none once the tests are over.
    pub fn next_round(&mut self) -> Vec<Group> {
        loop {
            let (stage, round) = (self.stage, self.round);
            let test = if stage == Stage::Nodes { Test::Allreduce } else { Test::Network };
            let is_long = self.standard.level == Some(Level::Long);
            let choose = |like: &LikeNodes| match stage {
                Stage::Nodes => alone(like, round),
                Stage::Pairs => {
                    let present = Vec::from_iter(
                        (0..like.nodes.len()).filter(|&it| is_present(like.nodes[it])),
                    );
                    let pairs = pairs(&like.meetings(), &present, round).into_iter();
                    pairs.map(|pair| pair.map(|it| whole(like.nodes[it])).into()).collect()
                }
                Stage::Rails if round < MOST_RAIL_ROUNDS => rails(like),
                Stage::Fleet if round == 0 && is_long => {
                    let sound = sound(like, &Blame::of(&like.meetings()));
                    Vec::from_iter(
                        (sound.len() > 2).then(|| sound.into_iter().map(whole).collect()),
                    )
                }
                _ => Vec::new(),
            };
            let all = LikeNodes::all(&self.fleet, &self.standard, test);
            let groups = all.iter().flat_map(choose).map(|members| Group { test, members, stage });
            let groups = Vec::from_iter(groups);
            self.round += 1;
            if !groups.is_empty() || stage == Stage::Over {
                return groups;
            }
            self.round = 0;
            self.stage = match stage {
                Stage::Nodes => Stage::Pairs,
                Stage::Pairs => Stage::Rails,
                Stage::Rails => Stage::Fleet,
                Stage::Fleet | Stage::Over => Stage::Over,
            };
        }
    }

    /// Takes a node out of a test, with no trial for it or its partners.
    pub fn leave(&mut self, worker: &str, test: Test, why: Left) {
        let why = match why {
            Left::Unable(why) => Left::Unable(printable(&why, TEXT_CHARS)),
            Left::Absent(why) => Left::Absent(printable(&why, TEXT_CHARS)),
        };
        self.seen(worker, test).into_iter().for_each(|seen| seen.left = Some(why.clone()));
    }

    /// Takes in each member's reply to [`Order::Run`](super::Order::Run).
    pub fn record(&mut self, group: &Group, replies: &[Reply]) {
        let text = |text: &String| printable(text, TEXT_CHARS);
        let name = |name: &String| printable(name, NAME_CHARS);
        let measured = Vec::from_iter(replies.iter().map(|reply| match reply {
            Reply::Measured(it) if it.gb_s > 0.0 && it.gb_s < 1e9 => Ok(it),
            Reply::Failed(why) | Reply::Unable(why) => Err(text(why)),
            _ => Err("its worker gave no rate".into()),
        }));
        let all = || measured.iter().flatten();
        let failure = measured.iter().find_map(|it| it.as_ref().err());
        let wrong_nodes = all().filter(|it| it.wrong.is_some()).count();
        let shared = Trial {
            gb_s: all().map(|it| it.gb_s).reduce(f64::min).filter(|_| failure.is_none()),
            latency_ns: all().map(|it| it.latency_ns).max().filter(|_| failure.is_none()),
            failure: failure.cloned(),
            wrong: all().find_map(|it| it.wrong.as_ref()).map(text),
            ..Default::default()
        };
        let nothing = Measured::default();
        for (place, ((worker, gpus), own)) in group.members.iter().zip(&measured).enumerate() {
            let partner = || group.members[1 - place].0.clone();
            let with = match group.stage {
                Stage::Pairs => With::Partner(partner()),
                // The second is there only to serve the first.
                Stage::Rails if place > 0 => continue,
                Stage::Rails => With::Rail { partner: partner(), gpu: gpus[0] },
                Stage::Fleet => With::Fleet(group.members.len()),
                Stage::Nodes | Stage::Over => With::Itself,
            };
            let own = *own.as_ref().unwrap_or(&&nothing);
            let trial = Trial {
                with,
                wrong_on: gpus.iter().copied().filter(|gpu| own.wrong_on.contains(gpu)).collect(),
                is_wrong_elsewhere: wrong_nodes > usize::from(own.wrong.is_some()),
                transport: own.transport.as_ref().map(name),
                is_forced: own.is_forced,
                ports: own.ports.iter().take(gpus.len().max(2)).map(name).collect(),
                ..shared.clone()
            };
            if let Some(seen) = self.seen(worker, group.test) {
                seen.trials.push(trial);
            }
        }
    }

    fn seen(&mut self, worker: &str, test: Test) -> Option<&mut Collectives> {
        self.fleet.cards[*self.places.get(worker)?].collectives.get_mut(&test)
    }
}

type Members = Vec<(String, Vec<u32>)>;

fn whole(node: Node) -> (String, Vec<u32>) {
    (node.name().into(), node.seen.gpus.clone())
}

/// A node whose own cards cannot be joined would only hold up its partners.
fn is_present(node: Node) -> bool {
    let own = node.card.trials(Test::Allreduce);
    node.seen.left.is_none() && own.last().is_none_or(|trial| trial.failure.is_none())
}

/// Every node, and then once more those that did not pass.
fn alone(like: &LikeNodes, round: usize) -> Vec<Members> {
    let is_due = |node: &&Node| {
        round < 2 && node.seen.left.is_none() && !node.trials().any(|it| it.reaches(like.least()))
    };
    like.nodes.iter().filter(is_due).map(|&node| vec![whole(node)]).collect()
}

fn sound<'a>(like: &LikeNodes<'a>, blame: &Blame) -> Vec<Node<'a>> {
    let is_sound = |&place: &usize| {
        blame.has_passed(place)
            && !blame.is_at_fault(place)
            && blame.unexplained(place).count() == 0
    };
    let nodes = (0..like.nodes.len()).filter(is_sound).map(|place| like.nodes[place]);
    nodes.filter(|&node| is_present(node)).collect()
}

/// The next card of each node that is at fault, with the same card of a sound node.
fn rails(like: &LikeNodes) -> Vec<Members> {
    let meetings = like.meetings();
    let blame = Blame::of(&meetings);
    let next_card = |(place, &node): (usize, &Node)| {
        let dead = BTreeSet::from_iter(node.rails().map(|(_, trial)| trial.failure.is_some()));
        let is_cut_off = node.rails().count() >= MOST_DEAD_RAILS && !dead.contains(&false);
        let (index, cards) = (node.rails().count(), node.seen.gpus.len());
        let is_due = blame.is_at_fault(place) && is_present(node) && !is_cut_off;
        (is_due && cards > 1 && index < cards).then_some((place, index))
    };
    let card = |node: Node, index: usize| (node.name().into(), vec![node.seen.gpus[index]]);
    let due = like.nodes.iter().enumerate().filter_map(next_card).zip(sound(like, &blame));
    due.map(|((place, index), partner)| vec![card(like.nodes[place], index), card(partner, index)])
        .collect()
}
