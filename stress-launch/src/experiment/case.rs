//! A `[[cases]]` table: one run, search or sweep.

use std::iter::repeat_n;

use serde::{Deserialize, Serialize};

use super::group::Group;
use crate::{Failure, Program, document::Table, text::leading_key};

const RUN: &str = "run";
const EXPECT_GPUS: &str = "expect-gpus";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Case {
    pub name: String,
    /// `run`, or a subcommand such as `sweep cpu`.
    pub kind: String,
    /// Each is one `--key=value` or `--key`.
    pub flags: Vec<String>,
}

impl Case {
    pub fn parse(
        table: &Table,
        groups: &[Group],
        controllers: u32,
        program: &dyn Program,
    ) -> Result<Self, Failure> {
        let kinds = program.case_kinds();
        let names: Vec<_> = kinds.iter().map(String::as_str).collect();
        let kind = table.choice("kind", &names)?.unwrap_or(RUN.into());
        let flags = program.flags(&kind, table, &["name", "kind"])?;
        let name = super::name(table)?.unwrap_or_else(|| kind.replace(' ', "-"));
        let case = Self { name, kind, flags };
        if let Some(key) = ["workers", "out", "route", "retest", "share"]
            .into_iter()
            .find(|key| case.values(key).count() > 0)
        {
            return Err(table.error(key, format!("a case cannot set {key}: the trial does")));
        }
        if let Some((key, problem)) = case.unshareable().filter(|_| controllers > 1) {
            return Err(table.error(key, format!("{problem}, so it needs controllers = 1")));
        }

        // What a command accepts depends on the number of workers, and on their protocol.
        let schemes = groups.iter().flat_map(|group| {
            repeat_n(if group.http { "http://" } else { "" }, group.count as usize)
        });
        let stand_ins: Vec<_> =
            schemes.zip(0..).map(|(scheme, n)| format!("{scheme}w{n}")).collect();
        let stand_ins = format!("--workers={}", stand_ins.join(","));
        let share = (controllers > 1).then(|| format!("--share={}/{controllers}", controllers - 1));
        let words = case.words().chain([&stand_ins, "--out=results"]).chain(share.as_deref());
        let checked = program.check(&Vec::from_iter(words));
        checked.map_err(|(key, failure)| table.error(&key, failure.message))?;
        Ok(case)
    }

    /// The key that keeps several controllers from sharing it, and why.
    fn unshareable(&self) -> Option<(&'static str, &'static str)> {
        let has_own_log = |key| self.values(key).any(|file| file.starts_with('/'));
        let obstacles = [
            (self.is_sweep(), "kind", "a sweep measures one controller"),
            (self.kind == "search", "kind", "a search picks each rate from the whole fleet's last"),
            (self.values("prometheus").count() > 0, "prometheus", "only one can serve an address"),
            (has_own_log("log-actions"), "log-actions", "only one can write to an absolute path"),
            (has_own_log("log-requests"), "log-requests", "only one can write to an absolute path"),
        ];
        obstacles.into_iter().find(|&(is_there, ..)| is_there).map(|(_, key, why)| (key, why))
    }

    /// Its subcommand and flags.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.kind
            .split(' ')
            .filter(|&word| word != RUN)
            .chain(self.flags.iter().map(|flag| &**flag))
    }

    /// The case as it runs on the workers that `is_present` picks by their place: each must have its
    /// group's GPUs, unless the case says how many.
    pub fn on_workers(&self, groups: &[Group], is_present: impl Fn(usize) -> bool) -> Self {
        // An inference server counts as one GPU, however many it has.
        let has_counts = !self.is_sweep() && groups.iter().any(|it| it.gpus.is_some() && !it.http);
        let of_group =
            |group: &Group| repeat_n(group.gpus.unwrap_or(1).to_string(), group.count as usize);
        let own: Vec<_> = self.values(EXPECT_GPUS).map(String::from).collect();
        let counts = match own.len() {
            0 if has_counts => groups.iter().flat_map(of_group).collect(),
            0 | 1 => return self.clone(),
            _ => own,
        };
        let present = counts.into_iter().enumerate().filter(|&(place, _)| is_present(place));
        let mut counts: Vec<_> = present.map(|(_, count)| count).collect();
        if counts.iter().all(|count| *count == counts[0]) {
            counts.truncate(1);
        }
        let mut case = self.clone();
        case.set(format!("--{EXPECT_GPUS}={}", counts.join(",")));
        case
    }

    /// Every value of a setting, with lists split at their commas.
    fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        let flags = self.flags.iter().filter(move |flag| leading_key(flag) == Some(key));
        flags.filter_map(|flag| flag.split_once('=')).flat_map(|(_, list)| list.split(','))
    }

    /// Adds `--key=value` or `--key`, in place of any with that key.
    pub fn set(&mut self, flag: String) {
        self.flags.retain(|other| leading_key(other) != leading_key(&flag));
        self.flags.push(flag);
    }

    pub fn is_sweep(&self) -> bool {
        self.kind.starts_with("sweep")
    }

    pub fn allows_missing_workers(&self) -> bool {
        self.values("allow").any(|kind| kind.trim().eq_ignore_ascii_case("missing-worker"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::document::Document;

    struct NoProgram;

    impl Program for NoProgram {
        fn case_kinds(&self) -> Vec<String> {
            unreachable!()
        }

        fn flags(&self, _: &str, _: &Table, _: &[&str]) -> Result<Vec<String>, Failure> {
            unreachable!()
        }

        fn check(&self, _: &[&str]) -> Result<(), (String, Failure)> {
            unreachable!()
        }
    }

    #[test]
    fn expected_gpus_follow_the_workers_that_are_present() {
        let flags = |groups: &[&str], kind: &str, own: &str, lost: Option<usize>| {
            let group = |keys: &&str| {
                let text = format!("kind = 'command'\ncommand = 'serve'\n{keys}");
                Group::parse(
                    &Document { origin: String::new(), text, is_private: false }.root().unwrap(),
                    &NoProgram,
                )
            };
            let groups: Vec<_> = groups.iter().map(group).map(Result::unwrap).collect();
            let flags = own.split_whitespace().map(Into::into).collect();
            let case = Case { name: String::new(), kind: kind.into(), flags };
            case.on_workers(&groups, |place| Some(place) != lost).flags.join(" ")
        };
        let unlike = ["gpus = 4\ncount = 2", "gpus = 8"];
        assert_eq!(flags(&unlike, "run", "", None), "--expect-gpus=4,4,8");
        assert_eq!(flags(&unlike, "search", "", Some(0)), "--expect-gpus=4,8");
        assert_eq!(flags(&unlike, "run", "", Some(2)), "--expect-gpus=4");
        assert_eq!(flags(&unlike, "run", "--expect-gpus=2", Some(0)), "--expect-gpus=2");
        assert_eq!(flags(&unlike, "run", "--expect-gpus=1,2,3", Some(1)), "--expect-gpus=1,3");
        assert_eq!(flags(&["", "gpus = 8"], "run", "", None), "--expect-gpus=1,8");
        assert_eq!(flags(&unlike, "sweep fanout", "", None), "");
        assert_eq!(flags(&[""], "run", "", None), "");
        assert_eq!(flags(&["gpus = 4\nprotocol = 'http'"], "run", "", None), "");
    }
}
