//! Collects the Xids that NVML reports as events.

use std::{sync::Arc, thread, time::Duration};

use gpu_health::facts::List;
use nvml_wrapper::{bitmasks::event::EventTypes, enums::event::XidError, error::NvmlError};

use super::{NvmlCard, spawn, unwrapped};
use crate::machine::MAX_XIDS;

const WAIT: Duration = Duration::from_secs(1);
/// What NVML reports for an Xid that it has no number for.
const UNKNOWN_XID: u32 = 999;

/// From now on. A card for which that cannot be done has no `xids` fact.
///
/// Each card has a set of events, so that one that is lost does not end the others'.
pub fn watch_xids(cards: &[Arc<NvmlCard>]) {
    for card in cards {
        let Some(device) = &card.device else { continue };
        let register = |set| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok();
        let Some(events) = device.nvml().create_event_set().ok().and_then(register) else {
            continue;
        };
        let (own, all) = (card.clone(), cards.to_vec());
        let collect = move || loop {
            match events.wait(WAIT.as_millis() as u32) {
                Ok(event) => {
                    let Some(xid) = event.event_data else { continue };
                    // A set may be told of other cards' events too.
                    let card = all.iter().find(|card| {
                        card.device.as_ref().is_some_and(|it| unwrapped::is_same(it, &event.device))
                    });
                    let code =
                        if let XidError::Value(code) = xid { code as u32 } else { UNKNOWN_XID };
                    card.into_iter().for_each(|card| add(card, code));
                }
                Err(NvmlError::Timeout) => {}
                Err(_) => {
                    // Nobody can say any longer that there was none.
                    own.settled.lock().xids.take_if(|seen| seen.items.is_empty());
                    thread::sleep(WAIT);
                }
            }
        };
        card.settled.lock().xids.get_or_insert(List::from_iter([]));
        if !spawn("xids", collect) {
            card.settled.lock().xids = None;
        }
    }
}

fn add(card: &NvmlCard, code: u32) {
    let mut facts = card.settled.lock();
    let seen = &mut facts.xids.get_or_insert(List::from_iter([])).items;
    if let (Err(place), ..MAX_XIDS) = (seen.binary_search(&code), seen.len()) {
        seen.insert(place, code);
    }
}
