//! Reads struct offsets and enum values from the kernel's BTF. aya keeps its parsed types private,
//! and this indexes only the few that are asked for.

use anyhow::{Context, Result};

const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FUNCTION: u32 = 12;
/// `typedef`, `volatile` and `const`, which stand for another type.
const TRANSPARENT_KINDS: [u32; 3] = [8, 9, 10];

pub struct Btf<'a> {
    /// The type section. Each type has three words (its name, its kind and member count, and its size
    /// or target type), and then its members.
    words: &'a [u32],
    /// The index in `words` of each type, starting with the type of id 1, and then the end of the last.
    starts: Vec<u32>,
    /// The [`name_prefix`] and the id of each struct and enum, so that a search reads few names.
    named: Vec<(u32, u32)>,
    strings: &'a [u8],
}

fn kind(words: &[u32]) -> u32 {
    words[1] >> 24 & 0x1f
}

/// Returns a name's first two bytes. They are kept in a word because rustc 1.95 miscompiles a `([u8; 2], u32)` that is made in a loop.
fn name_prefix(name: &[u8]) -> Option<u32> {
    name.first_chunk().map(|bytes| u16::from_ne_bytes(*bytes).into())
}

impl<'a> Btf<'a> {
    /// Returns `None` if the file is not well-formed BTF.
    pub fn parse(file: &'a [u32]) -> Option<Self> {
        let &[magic, header, type_start, type_length, string_start, string_length] =
            file.first_chunk()?;
        if magic as u16 != MAGIC {
            return None;
        }
        let body = bytemuck::cast_slice::<u32, u8>(file).get(header as usize..)?;
        let section = |start: u32, length: u32| body.get(start as usize..)?.get(..length as usize);
        let words: &[u32] = bytemuck::try_cast_slice(section(type_start, type_length)?).ok()?;
        let strings = section(string_start, string_length)?;
        let (mut rest, mut starts, mut named) = (words, vec![0], Vec::new());
        while rest.len() >= 3 {
            let members = rest[1] as usize & 0xffff;
            let extra = match kind(rest) {
                1 | 14 | 17 => 1,
                3 => 3,
                STRUCT | UNION | 15 | 19 => 3 * members,
                ENUM | 13 => 2 * members,
                _ => 0,
            };
            if matches!(kind(rest), STRUCT | ENUM)
                && let Some(start) = strings.get(rest[0] as usize..).and_then(name_prefix)
            {
                named.push((start, starts.len() as u32));
            }
            rest = rest.get(3 + extra..)?;
            starts.push((words.len() - rest.len()) as u32);
        }
        Some(Self { words, starts, named, strings })
    }

    fn by_id(&self, id: u32) -> Option<&'a [u32]> {
        let &[start, end] = self.starts.get(id.checked_sub(1)? as usize..)?.first_chunk()?;
        Some(&self.words[start as usize..end as usize])
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let rest =
            self.strings.get(offset as usize..).and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    fn find(&self, wanted: u32, name: &str) -> Option<&'a [u32]> {
        let mut types = self
            .named
            .iter()
            .filter(|(prefix, _)| Some(*prefix) == name_prefix(name.as_bytes()))
            .filter_map(|(_, id)| self.by_id(*id));
        types.find(|words| kind(words) == wanted && self.is_named(words[0], name))
    }

    pub fn function_id(&self, name: &str) -> Option<u32> {
        let is_it = |words: &[u32]| kind(words) == FUNCTION && self.is_named(words[0], name);
        (1..self.starts.len() as u32).find(|id| self.by_id(*id).is_some_and(is_it))
    }

    /// The byte offset of a member, given as `struct.member` or `struct.member.member`.
    pub fn offset(&self, path: &str) -> Result<u32> {
        let mut names = path.split('.');
        let outer = names.next().and_then(|name| self.find(STRUCT, name));
        let found = outer.and_then(|outer| {
            names.try_fold((0, outer), |(bits, words), name| {
                self.member(words, name).map(|(more, inner)| (bits + more, inner))
            })
        });
        Ok(found.with_context(|| format!("this kernel's BTF has no {path}"))?.0 / 8)
    }

    /// A member's offset in bits and its type. Looks inside members that have no name.
    fn member(&self, outer: &[u32], name: &str) -> Option<(u32, &'a [u32])> {
        if !matches!(kind(outer), STRUCT | UNION) {
            return None;
        }
        outer[3..].chunks_exact(3).find_map(|member| {
            let bits = member[2] & 0xff_ffff;
            let mut inner = self.by_id(member[1])?;
            while TRANSPARENT_KINDS.contains(&kind(inner)) {
                inner = self.by_id(inner[2])?;
            }
            match member[0] {
                0 => self.member(inner, name).map(|(more, inner)| (bits + more, inner)),
                offset => self.is_named(offset, name).then_some((bits, inner)),
            }
        })
    }

    pub fn enum_value(&self, name: &str, variant: &str) -> Option<u32> {
        let mut variants = self.find(ENUM, name)?[3..].chunks_exact(2);
        variants.find(|pair| self.is_named(pair[0], variant)).map(|pair| pair[1])
    }
}

#[test]
fn members_are_found_through_unnamed_unions() {
    let strings = b"\0task\0pid\0id\0cpu\0\0\0\0";
    #[rustfmt::skip]
    let types = [
        0, 1 << 24, 4, 32,                               // 1: int
        0, UNION << 24 | 1, 4, 6, 1, 32,                 // 2: union { int pid; }, 4 bytes in
        1, STRUCT << 24 | 2, 16, 10, 1, 0, 0, 2, 64,     // 3: struct task { int id; union; }
        10, ENUM << 24 | 1, 4, 13, 7,                    // 4: enum id { cpu = 7 }
    ];
    let length = types.len() as u32 * 4;
    let mut file = vec![MAGIC.into(), 24, 0, length, length, strings.len() as u32];
    file.extend(types);
    file.extend(strings.chunks(4).map(bytemuck::pod_read_unaligned::<u32>));
    let btf = Btf::parse(&file).unwrap();
    assert_eq!((btf.offset("task.id").unwrap(), btf.offset("task.pid").unwrap()), (0, 12));
    assert_eq!(btf.enum_value("id", "cpu"), Some(7));
    assert!(btf.offset("task.pi").is_err() && btf.offset("task.id.id").is_err());
    assert!((0..file.len()).all(|length| Btf::parse(&file[..length]).is_none()));
}
