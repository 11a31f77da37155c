//! Seeded prompts, of words so common that tokenizers give each one token.

use std::sync::LazyLock;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use twox_hash::XxHash3_64;

const WORDS: &str = "\
    time year people way day man thing woman life child world school state family student group \
    country problem hand part place case week company system program question work number night \
    point home water room mother area money story fact month lot right study book eye job word \
    business issue side kind head house service friend father power hour game line end member \
    law car city name team minute idea body back parent face level office door health person art \
    war history party result change morning reason research girl moment air teacher force food \
    music market sense plan interest death effect class field role effort rate heart show leader \
    light voice wife mind price report son view town road arm value action model season tax \
    player record paper space ground form event matter center table court oil cost figure street \
    image phone picture piece land doctor wall worker news test movie north love step film tree \
    source hair window river garden summer winter bridge island forest stone glass horse letter \
    train ship farm hill lake rain snow wind fire gold iron salt bread milk fish bird dog cat \
    king star moon sun sea green red blue white black small large old young long short high low \
    early late warm cold quiet open clear strong simple quick slow dark bright deep wide soft \
    hard rich fresh find take give make keep hold bring build carry follow watch read write \
    speak walk run stand move turn grow learn teach draw sing sleep eat drink cook wash paint \
    count share";
/// Without it, a model that cannot be held to a length has little to say.
const REQUEST: [&str; 7] = ["now", "write", "a", "long", "story", "about", "this"];
/// This many words spell a prompt's number.
const NUMBER_WORDS: usize = 4;

static WORD: LazyLock<Vec<&str>> = LazyLock::new(|| WORDS.split(' ').collect());

/// `shared` words that follow from the seed alone, then words that spell `number`, then others.
pub(super) fn prompt(seed: u64, number: u32, tokens: u32, shared: u32) -> String {
    let (tokens, shared) = (tokens as usize, shared.min(tokens - 1) as usize);
    let own = number.to_le_bytes().into_iter().chain(random(!seed ^ u64::from(number)));
    let has_room = tokens >= shared + NUMBER_WORDS + REQUEST.len();
    let request = if has_room { &REQUEST[..] } else { &[] };
    let words = random(seed).take(shared).chain(own).map(|byte| WORD[usize::from(byte)]);
    words.take(tokens - request.len()).chain(request.iter().copied()).collect::<Vec<_>>().join(" ")
}

/// `each` words for every id, which follow from that id and the seed. `number` gives any others.
pub(super) fn blocks(seed: u64, number: u32, tokens: u32, ids: &[u64], each: u32) -> String {
    let block = |id: &u64| random(XxHash3_64::oneshot_with_seed(seed, &id.to_le_bytes()));
    let shared = ids.iter().flat_map(|id| block(id).take(each as usize));
    let words = shared.chain(random(!seed ^ u64::from(number))).map(|byte| WORD[usize::from(byte)]);
    words.take(tokens as usize).collect::<Vec<_>>().join(" ")
}

fn random(seed: u64) -> impl Iterator<Item = u8> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    std::iter::repeat_with(move || random.random())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn prompts_have_their_length_and_part_right_after_what_they_share() {
        assert_eq!(WORD.iter().collect::<HashSet<_>>().len(), 256);
        for (tokens, shared) in [(1, 0), (5, 0), (300, 0), (300, 100), (3, 100)] {
            let all: Vec<_> = (0..256).map(|number| prompt(1, number, tokens, shared)).collect();
            let beginnings = |count: u32| {
                let first =
                    |text: &String| text.split(' ').take(count as usize).collect::<String>();
                all.iter().map(first).collect::<HashSet<_>>().len()
            };
            let shared = shared.min(tokens - 1);
            assert_eq!((beginnings(shared), beginnings(shared + 1)), (1, 256));
            assert!(all.iter().all(|text| text.split(' ').count() == tokens as usize));
        }
    }
}
