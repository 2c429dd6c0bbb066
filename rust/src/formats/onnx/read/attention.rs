//! `Attention` and `RotaryEmbedding` of opset 23.

use super::node::{Node, Translation};
use crate::graph::{Op, Refusable, Term, Unary};
use crate::tensor::DType;

impl<'b> Node<'_, 'b> {
    pub fn attention(&self) -> Translation<'b> {
        match self.op() {
            _ if self.proto.domain == "com.microsoft" => Ok(None),
            "Attention" => self.attend().map(Some),
            "RotaryEmbedding" => self.rotate().map(|result| Some(vec![result])),
            _ => Ok(None),
        }
    }

    /// An operand as (batch, heads, sequence, head size). One of rank 3 has its heads joined.
    fn with_heads(&self, slot: usize, heads: &str) -> Refusable<Term<'b>> {
        let (term, heads) = (self.input(slot)?, self.int(heads, 1).max(1) as usize);
        Ok(match term.shape()[..] {
            [batch, length, width] => {
                term.reshape(&[batch, length, heads, width / heads]).move_axis(2, 1)
            }
            _ => term,
        })
    }

    fn like_input(&self, result: Term<'b>) -> Refusable<Term<'b>> {
        Ok(if self.x()?.rank() == 3 {
            result.move_axis(1, 2).reshape(&self.shape()?)
        } else {
            result
        })
    }

    fn attend(&self) -> Refusable<Vec<Term<'b>>> {
        self.allow_only(&[
            "is_causal",
            "kv_num_heads",
            "q_num_heads",
            "qk_matmul_output_mode",
            "scale",
            "softcap",
            "softmax_precision",
        ])?;
        if self.optional(6).is_some() {
            return Err("its keys have lengths of their own".into());
        }
        let query = self.with_heads(0, "q_num_heads")?;
        let with_past = |slot: usize| -> Refusable<Term<'b>> {
            let present = self.with_heads(slot, "kv_num_heads")?;
            Ok(self.optional(slot + 3).map_or(present, |past| Term::concat(&[past, present], 2)))
        };
        let (key, value) = (with_past(1)?, with_past(2)?);
        let (heads, rows, columns) = (query.shape()[1], query.shape()[2], key.shape()[2]);
        let shared = |term: Term<'b>| match heads / term.shape()[1] {
            1 => term,
            group => term.take(1, (0..heads).map(|head| head / group)),
        };
        let scale = self.real("scale", (query.shape()[3] as f32).powf(-0.5));
        let mut scores = (query * scale).matmul(shared(key).move_axis(3, 2));
        let cap = self.real("softcap", 0.0);
        if cap > 0.0 {
            scores = (scores / cap).unary(Unary::Tanh) * cap;
        }
        if let Some(mask) = self.optional(3) {
            // A row that a mask hides wholly must give zeros, which a softmax does not.
            let numbers = mask.value().reals().filter(|_| mask.shape().last() == Some(&columns));
            let is_bool = mask.value().dtype == DType::Bool;
            let hides =
                |&number: &f64| if is_bool { number == 0.0 } else { number == f64::NEG_INFINITY };
            let numbers = numbers.ok_or("its mask is short, or not a constant")?;
            if numbers
                .chunks(columns)
                .any(|row| hides(&row[0]) && (self.flag("is_causal") || row.iter().all(hides)))
            {
                return Err("its mask may hide a whole row".into());
            }
            let bias = |number: &f64| {
                if hides(number) {
                    f64::MIN
                } else if is_bool {
                    0.0
                } else {
                    *number
                }
            };
            scores = scores + query.numbers(&mask.shape(), numbers.iter().map(bias));
        }
        if self.flag("is_causal") {
            let past = self.optional(4).map_or(0, |past| past.shape()[2]);
            let bias = |at: usize| if at % columns > at / columns + past { f64::MIN } else { 0.0 };
            scores = scores + query.numbers(&[rows, columns], (0..rows * columns).map(bias));
        }
        let attended = scores.softmax(3, Op::Softmax).matmul(shared(value));
        Ok(vec![self.like_input(attended)?, key, value])
    }

    fn rotate(&self) -> Refusable<Term<'b>> {
        let x = self.with_heads(0, "num_heads")?;
        let (shape, interleaved) = (x.shape(), self.flag("interleaved"));
        let turned = Some(self.int("rotary_embedding_dim", 0) as usize).filter(|&size| size > 0);
        let half = turned.unwrap_or(shape[3]) / 2;
        let table = |slot| -> Refusable<Term<'b>> {
            let mut table = self.input(slot)?;
            if let Some(positions) = self.optional(3) {
                table = table.gather(0, positions.as_indices(table.shape()[0])?);
            }
            Ok(table.slice(2, 0, 1, half).reshape(&[table.shape()[0], 1, shape[2], half]))
        };
        let (cos, sin) = (table(1)?, table(2)?);
        let [a, b] = [0, 1].map(|i| {
            if interleaved { x.slice(3, i, 2, half) } else { x.slice(3, i * half, 1, half) }
        });
        let mut parts = vec![Term::concat(&[a * cos - b * sin, a * sin + b * cos], 3)];
        if interleaved {
            parts[0] = parts[0].take(3, (0..2 * half).map(|i| i / 2 + i % 2 * half));
        }
        parts.extend((2 * half < shape[3]).then(|| x.slice(3, 2 * half, 1, shape[3] - 2 * half)));
        self.like_input(Term::concat(&parts, 3))
    }
}
