//! The cards of a known good run, which count as peers.

use gpu_health::Evidence;

use super::ModelSpec;

#[derive(Debug, Default)]
pub(crate) struct Baseline {
    pub cards: Vec<Evidence>,
    /// That run's paths, by whose places its evidence names them.
    pub models: Vec<String>,
}

impl Baseline {
    /// The cards, with their times for those of `models` that they ran.
    pub fn for_models(&self, models: &[ModelSpec]) -> Vec<Evidence> {
        let renumber = |entry: &mut u32| {
            let path = self.models.get(*entry as usize);
            let place = models.iter().position(|model| Some(&model.path) == path);
            place.map(|place| *entry = place as u32).is_some()
        };
        let mut cards = self.cards.clone();
        for card in &mut cards {
            card.device_times.retain_mut(|it| renumber(&mut it.task.model));
            card.server_speeds.retain_mut(|it| renumber(&mut it.model));
        }
        cards
    }
}
