//! A file for a model with another number of blocks: where its blocks went, or a warning that this is not known.

use super::key::{Name, flatten, split_at_number};
use super::lineage::Lineage;

/// Where each block of a file's model is in the loaded one, where one was made by inserting blocks into the other.
#[derive(Debug)]
pub struct BlockMap {
    /// The names of the list of blocks.
    list: &'static [&'static str],
    /// `None` for a block that the loaded model lacks.
    places: Vec<Option<usize>>,
    /// How many blocks the file reaches, and how many the loaded model has.
    reached: usize,
    loaded: usize,
}

impl BlockMap {
    pub fn new(file: &Lineage, model: &Lineage) -> Option<Self> {
        let (smallest, insertions) = model.family.deepened?;
        // Each model's blocks. A block keeps its number in every model that inherits it.
        let mut models = vec![(0..smallest).collect::<Vec<_>>()];
        for positions in insertions {
            let mut blocks = models.last()?.clone();
            positions.iter().for_each(|position| blocks.insert(*position, blocks.len()));
            models.push(blocks);
        }
        let (reached, loaded) = (file.depths[0], model.depths[0]);
        let target = models.iter().find(|blocks| blocks.len() == loaded)?;
        let source = models.iter().find(|blocks| blocks.len() >= reached).filter(|it| *it != target && reached > 0)?;
        let places = source.iter().map(|block| target.iter().position(|other| other == block)).collect();
        Some(Self { list: model.family.blocks[0].names, places, reached, loaded })
    }

    /// `name` with its block's number in the loaded model, or `None` if that lacks the block.
    pub fn moved(&self, name: Name) -> Option<Name> {
        let flat = flatten(&name.path);
        match split_at_number(&flat).filter(|(list, ..)| self.list.contains(list)) {
            Some((list, index, rest)) => {
                Some(Name { path: format!("{list}_{}{rest}", (*self.places.get(index)?)?), ..name })
            }
            None => Some(name),
        }
    }

    /// Whether the file shows its model's depth, by having the last block.
    pub fn is_certain(&self) -> bool {
        self.reached == self.places.len()
    }

    pub fn description(&self) -> String {
        let (own, loaded) = (self.places.len(), self.loaded);
        let origin = match self.is_certain() {
            true => "it was made".into(),
            false => format!("its last block is number {}, so it is taken to be made", self.reached - 1),
        };
        format!(
            "{origin} for the model of {own} blocks, and its blocks were moved to their places among these {loaded}"
        )
    }
}

/// A warning for each list of blocks whose length shows that the file was made for a deeper or shallower model.
pub fn warnings(file: &Lineage, model: &Lineage) -> Vec<String> {
    let lists = model.family.blocks.iter().zip(file.depths.iter().zip(&model.depths)).enumerate();
    let other = lists.filter(|(list, (_, (own, loaded)))| {
        own != loaded && **loaded > 0 && (own > loaded || model.has_relative_of_depth(*list, **own))
    });
    let warning = |(_, (blocks, (own, loaded))): (_, (&super::names::Blocks, _))| {
        format!(
            "it has {own} blocks in `{}` and the model has {loaded}. They were matched by number, which is wrong \
             if blocks were added or removed before the last",
            blocks.names[0]
        )
    };
    other.map(warning).collect()
}
