//! Checks that sizes divide a number of ranks, and explains it when they do not.

use crate::Error;

/// Some ranks that are to be divided.
#[derive(Clone, Copy)]
pub(crate) struct Ranks {
    pub(crate) count: usize,
    /// Whose they are: "the world", "a stage".
    pub(crate) of: &'static str,
}

/// Whether another axis takes what the given sizes leave.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rest {
    Taken,
    MustBeOne,
}

type Factor = (&'static str, usize);

impl Ranks {
    /// What is left of the ranks after dividing by the sizes that were given.
    pub(crate) fn divide(
        self,
        sizes: &[(&'static str, Option<usize>)],
        rest: Rest,
    ) -> Result<usize, Error> {
        let given: Vec<Factor> =
            sizes.iter().filter_map(|&(name, size)| Some((name, size?))).collect();
        if let Some(left) = self.left_by(&given, rest) {
            return Ok(left);
        }
        let mut options = self.changing_one(&given, rest);
        if options.is_empty() {
            options.push(self.changing_all(&given, rest));
        }
        let options: Vec<String> = options.iter().map(|option| spell(option)).collect();
        Err(Error(format!(
            "{}; nearest that work: {}",
            self.complaint(&given),
            options.join(", or ")
        )))
    }

    fn left_by(self, factors: &[Factor], rest: Rest) -> Option<usize> {
        let product = product(factors)?;
        let left = self.count.checked_div(product)?;
        (left * product == self.count && (rest == Rest::Taken || left == 1)).then_some(left)
    }

    fn complaint(self, given: &[Factor]) -> String {
        let Self { count, of } = self;
        let (mut sizes, product) = (spell(given), product(given));
        if let (Some(product), true) = (product, given.len() > 1) {
            sizes += &format!(" = {product}");
        }
        match product {
            Some(0) => format!("{sizes} leaves no ranks: every size must be at least 1"),
            Some(product) if count.is_multiple_of(product) => {
                format!("{sizes} covers only part of {of} of {count} ranks")
            }
            Some(product) if product < count => format!(
                "{sizes} does not divide {of} of {count} ranks ({count} = {} × {product} + {})",
                count / product,
                count % product
            ),
            _ => format!("{sizes} is more than {of} of {count} ranks"),
        }
    }

    /// For each size, the nearest values below and above it that work with the others as they are.
    fn changing_one(self, given: &[Factor], rest: Rest) -> Vec<Vec<Factor>> {
        let mut options = Vec::new();
        for (position, &(_, size)) in given.iter().enumerate() {
            let with = |value| {
                let mut changed = given.to_vec();
                changed[position].1 = value;
                changed
            };
            let works = |&value: &usize| self.left_by(&with(value), rest).is_some();
            let below = divisors(self.count).filter(|&value| value < size).filter(works).max();
            let above = divisors(self.count).filter(|&value| value > size).filter(works).min();
            options.extend(below.into_iter().chain(above).map(with));
        }
        options
    }

    fn changing_all(self, given: &[Factor], rest: Rest) -> Vec<Factor> {
        let mut left = self.count;
        let mut changed = given.to_vec();
        for (_, size) in &mut changed {
            *size = divisors(left).min_by_key(|value| value.abs_diff(*size)).unwrap_or(1);
            left /= *size;
        }
        if let (Rest::MustBeOne, Some((_, last))) = (rest, changed.last_mut()) {
            *last *= left;
        }
        changed
    }
}

fn product(factors: &[Factor]) -> Option<usize> {
    factors.iter().try_fold(1usize, |product, (_, size)| product.checked_mul(*size))
}

fn divisors(count: usize) -> impl Iterator<Item = usize> {
    let small = (1..=count.isqrt()).filter(move |&value| count.is_multiple_of(value));
    small.flat_map(move |value| [value, count / value])
}

fn spell(factors: &[Factor]) -> String {
    factors.iter().map(|(name, size)| format!("{name} {size}")).collect::<Vec<_>>().join(" × ")
}
