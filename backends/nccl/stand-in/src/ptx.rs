//! An interpreter for as much PTX as the backend's kernels use, so that tests run their text.

use half::f16;

use crate::{memory, require};

pub(crate) struct Module(Vec<(&'static str, Kernel)>);

#[derive(Default)]
pub(crate) struct Kernel {
    pub(crate) parameters: Vec<&'static str>,
    /// Each operand is a register: constants, labels and parameters start with their value.
    operands: Vec<&'static str>,
    labels: Vec<(&'static str, usize)>,
    code: Vec<Instruction>,
}

struct Instruction {
    /// A predicate, and the value that it must have.
    guard: Option<(usize, bool)>,
    opcode: &'static str,
    operands: [usize; 4],
}

impl Module {
    pub(crate) fn parse(text: &'static str) -> Self {
        let entries = text.split(".entry ").skip(1).filter_map(|entry| entry.split_once('('));
        Self(entries.map(|(name, rest)| (name, Kernel::parse(rest))).collect())
    }

    pub(crate) fn kernel(&self, name: &str) -> Option<&Kernel> {
        self.0.iter().find(|(its, _)| *its == name).map(|(_, kernel)| kernel)
    }
}

impl Kernel {
    fn parse(text: &'static str) -> Self {
        let (parameters, body) = text.split_once(')').expect("a list of parameters");
        let parameters = parameters.split(',').filter_map(|it| it.rsplit(' ').next()).collect();
        let mut kernel = Self { parameters, ..Self::default() };
        for line in body.lines().map(str::trim).filter(|line| !line.starts_with('.')) {
            if let Some(label) = line.strip_suffix(':') {
                kernel.labels.push((label, kernel.code.len()));
            } else if let Some(statement) = line.strip_suffix(';') {
                let words = statement.split([' ', ',', '[', ']']).filter(|word| !word.is_empty());
                let mut words = words.peekable();
                let guard = words.next_if(|word| word.starts_with('@')).map(|guard| {
                    (kernel.register(guard.trim_start_matches(['@', '!'])), !guard.contains('!'))
                });
                let opcode = words.next().expect("an opcode");
                let operands = [(); 4].map(|()| kernel.register(words.next().unwrap_or("0")));
                kernel.code.push(Instruction { guard, opcode, operands });
            }
        }
        kernel
    }

    fn register(&mut self, name: &'static str) -> usize {
        self.operands.iter().position(|known| *known == name).unwrap_or_else(|| {
            self.operands.push(name);
            self.operands.len() - 1
        })
    }

    pub(crate) fn run(&self, blocks: u32, block: u32, arguments: &[u64]) {
        let initial = |name: &&str| {
            let argument = self.parameters.iter().position(|it| it == name).map(|at| arguments[at]);
            let label = self.labels.iter().find(|(it, _)| it == name).map(|(_, at)| *at as u64);
            let block = (*name == "%ntid.x").then_some(block.into());
            argument.or(label).or(block).or(name.parse().ok()).unwrap_or(0xdead_dead_dead_dead)
        };
        let initial: Vec<u64> = self.operands.iter().map(initial).collect();
        let place = |name| self.operands.iter().position(|it| *it == name).expect("a thread's id");
        let (block_id, thread_id) = (place("%ctaid.x"), place("%tid.x"));
        for id in 0..u64::from(blocks) * u64::from(block) {
            let mut registers = initial.clone();
            registers[block_id] = id / u64::from(block);
            registers[thread_id] = id % u64::from(block);
            self.run_thread(&mut registers);
        }
    }

    fn run_thread(&self, registers: &mut [u64]) {
        let mut next = 0;
        loop {
            let Instruction { guard, opcode, operands } = self.code[next];
            next += 1;
            if guard.is_some_and(|(predicate, wanted)| (registers[predicate] != 0) != wanted) {
                continue;
            }
            let [first, a, b, c] = operands.map(|operand| registers[operand]);
            match opcode {
                "ret" => return,
                "bra" => next = first as usize,
                "st.b16" | "st.f32" | "st.f64" => {
                    memory::write(first, &a.to_le_bytes()[..width(opcode, first)]);
                }
                _ => registers[operands[0]] = evaluate(opcode, a, b, c),
            }
        }
    }
}

/// How many bytes a load or store at `address` moves.
fn width(opcode: &str, address: u64) -> usize {
    let bytes = opcode[opcode.len() - 2..].parse::<usize>().expect("a width in bits") / 8;
    require(address.is_multiple_of(bytes as u64), "an access must be aligned");
    bytes
}

fn evaluate(opcode: &str, a: u64, b: u64, c: u64) -> u64 {
    let low = |value: u64| value & 0xffff_ffff;
    let (x, y) = (f32::from_bits(a as u32), f32::from_bits(b as u32));
    let (wide_x, wide_y) = (f64::from_bits(a), f64::from_bits(b));
    // A GPU's NaN has all bits of the fraction set, and so overflows careless rounding.
    let single = |value: f32| if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() };
    match opcode {
        "ld.param.u64" | "mov.u64" => a,
        "mov.u32" | "mov.b32" | "cvt.u64.u32" => low(a),
        "cvt.u32.u16" | "cvt.u16.u32" => a & 0xffff,
        "ld.b16" | "ld.f32" | "ld.f64" => {
            crate::arithmetic::bits(&memory::read(a, width(opcode, a)))
        }
        "add.u64" => a.wrapping_add(b),
        "add.u32" => low(low(a) + low(b)),
        "mul.wide.u32" => low(a) * low(b),
        "mad.lo.u64" => a.wrapping_mul(b).wrapping_add(c),
        "and.b32" => low(a & b),
        "shl.b32" => low(a << b),
        "shr.u32" => low(a) >> b,
        "setp.ge.u64" => (a >= b).into(),
        "setp.nan.f32" => (x.is_nan() || y.is_nan()).into(),
        "setp.nan.f64" => (wide_x.is_nan() || wide_y.is_nan()).into(),
        "cvt.f32.f16" => single(f16::from_bits(a as u16).to_f32()),
        "cvt.rn.f16.f32" => f16::from_f32(x).to_bits().into(),
        "cvt.rn.f32.u64" => single(a as f32),
        "cvt.rn.f64.u64" => (a as f64).to_bits(),
        "add.rn.f32" => single(x + y),
        "mul.rn.f32" => single(x * y),
        "div.rn.f32" => single(x / y),
        "min.f32" => single(extreme(x.into(), y.into(), true) as f32),
        "max.f32" => single(extreme(x.into(), y.into(), false) as f32),
        "add.rn.f64" => (wide_x + wide_y).to_bits(),
        "mul.rn.f64" => (wide_x * wide_y).to_bits(),
        "div.rn.f64" => (wide_x / wide_y).to_bits(),
        "min.f64" => extreme(wide_x, wide_y, true).to_bits(),
        "max.f64" => extreme(wide_x, wide_y, false).to_bits(),
        _ => {
            require(false, &format!("the stand-in does not know the instruction {opcode}"));
            0
        }
    }
}

/// PTX's `min` and `max`: a NaN is dropped, and -0 is less than +0.
pub(crate) fn extreme(x: f64, y: f64, least: bool) -> f64 {
    if y.is_nan() || !x.is_nan() && x.total_cmp(&y).is_lt() == least { x } else { y }
}
