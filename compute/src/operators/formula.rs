//! Einstein's notation for sums of products.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use ndlake_core::{Result, fail};

use crate::field::Field;

/// The length of the axes that each letter stands for.
pub(super) type Lengths = BTreeMap<char, u64>;

/// A formula such as `ij,jk->ik`.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Formula {
    /// The letters of each operand.
    pub inputs: Vec<Vec<char>>,
    /// The letters of the result.
    pub output: Vec<char>,
}

impl Formula {
    /// Parses a formula. Without an arrow, the result has the letters that occur once, in alphabetical order.
    pub fn parse(text: &str) -> Result<Formula> {
        let text: String = text.split_whitespace().collect();
        let (inputs, output) = text.split_once("->").map_or((&*text, None), |(inputs, output)| (inputs, Some(output)));
        let inputs = Vec::from_iter(inputs.split(',').map(|letters| Vec::from_iter(letters.chars())));
        let uses = |letter: &char, among: &[char]| among.iter().filter(|other| *other == letter).count();
        let all = inputs.concat();
        let once = || ('A'..='z').filter(|letter| uses(letter, &all) == 1).collect();
        let output: Vec<char> = output.map_or_else(once, |letters| letters.chars().collect());

        if let Some(other) = all.iter().chain(&output).find(|letter| !letter.is_ascii_alphabetic()) {
            fail!(Invalid, "the formula has {other:?}; write it with a letter for each axis, like 'ij,jk->ik'");
        }
        if let Some(letter) = output.iter().find(|letter| uses(letter, &output) > 1 || !all.contains(letter)) {
            fail!(Invalid, "the result's letter {letter:?} must stand there once, and in some operand");
        }
        Ok(Formula { inputs, output })
    }

    /// The length of each letter's axes.
    pub(crate) fn lengths(&self, operands: &[Field]) -> Result<Lengths> {
        if operands.len() != self.inputs.len() {
            fail!(Invalid, "the formula has {} operands, and {} are given", self.inputs.len(), operands.len());
        }
        let mut lengths = Lengths::new();
        for (field, letters) in operands.iter().zip(&self.inputs) {
            if letters.len() != field.shape().len() {
                fail!(Invalid, "{} has {} axes, and {} letters", field.name(), field.shape().len(), letters.len());
            }
            for (letter, &len) in letters.iter().zip(field.shape()) {
                let known = *lengths.entry(*letter).or_insert(len);
                if known != len {
                    fail!(Invalid, "the letter {letter:?} stands for axes of the lengths {known} and {len}");
                }
            }
        }
        Ok(lengths)
    }

    /// The type of the result for operands of these types.
    pub fn result_type(types: &[DataType]) -> DataType {
        if types.iter().all(|data_type| *data_type == DataType::Float32) {
            DataType::Float32
        } else if types.iter().all(|data_type| data_type.is_integer() || *data_type == DataType::Boolean) {
            DataType::Int64
        } else {
            DataType::Float64
        }
    }
}
