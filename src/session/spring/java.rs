//! Parses Java's serialization stream as data. No class is loaded and nothing is run.

use std::rc::Rc;

use serde_json::{Map, Value, json};

pub const MAGIC: &[u8] = b"\xac\xed\x00\x05";
const MAX_DEPTH: usize = 48;
const FIRST_HANDLE: u32 = 0x7e_0000;

const NULL: u8 = 0x70;
const REFERENCE: u8 = 0x71;
const CLASS_DESCRIPTION: u8 = 0x72;
const OBJECT: u8 = 0x73;
pub const STRING: u8 = 0x74;
const ARRAY: u8 = 0x75;
const CLASS: u8 = 0x76;
const BLOCK: u8 = 0x77;
const END_OF_BLOCK: u8 = 0x78;
const LONG_BLOCK: u8 = 0x7a;
const LONG_STRING: u8 = 0x7c;
const ENUM: u8 = 0x7e;

const HAS_WRITE_METHOD: u8 = 1;
const EXTERNALIZABLE: u8 = 4;
/// `CollSer` is the serial form of `List.of`, `Set.of` and, with this tag, `Map.of`.
const IMMUTABLE_MAP_TAG: u8 = 3;

/// Strings and boxed numbers come out as themselves, the JDK's lists and sets as arrays, and other
/// objects as maps of their fields.
pub fn parse_stream(stream: &[u8]) -> Option<Value> {
    // References can repeat a value, so the work is bounded by the size of the stream.
    let budget = 16 * stream.len() + 4096;
    Reader { rest: stream, handles: Vec::new(), budget, optional_budget: budget }.read_value(0)
}

struct Class {
    name: String,
    flags: u8,
    fields: Vec<(u8, String)>,
    parent: Option<Rc<Class>>,
    superclass_count: usize,
}

enum Handle {
    Class(Rc<Class>),
    String(String),
    /// The string fields of an object, which are all that a back-reference to it returns.
    Object(Rc<[(String, String)]>),
    /// A back-reference to it reads as null.
    Other,
}

struct Reader<'a> {
    rest: &'a [u8],
    handles: Vec<Handle>,
    budget: usize,
    /// For superclass names and back-references to objects, which are omitted once it is used up.
    optional_budget: usize,
}

impl Reader<'_> {
    fn read_bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.rest.split_off(..N)?.try_into().ok()
    }

    fn read_byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn consume_budget(&mut self, size: usize) -> Option<()> {
        self.budget = self.budget.checked_sub(size + 1)?;
        Some(())
    }

    fn consume_optional_budget(&mut self, size: usize) -> bool {
        self.optional_budget = self.optional_budget.saturating_sub(size + 1);
        self.optional_budget > 0
    }

    fn read_short_string(&mut self) -> Option<String> {
        let size = u16::from_be_bytes(self.read_bytes()?);
        self.read_string(size.into())
    }

    /// Java's modified UTF-8 encodes each UTF-16 unit separately.
    fn read_string(&mut self, size: usize) -> Option<String> {
        let mut bytes = self.rest.split_off(..size)?.iter().map(|&byte| u16::from(byte));
        let mut units = Vec::with_capacity(size);
        while let Some(first) = bytes.next() {
            units.push(match first {
                ..0x80 => first,
                0x80..0xe0 => (first & 0x1f) << 6 | bytes.next()? & 0x3f,
                _ => (first & 0x0f) << 12 | (bytes.next()? & 0x3f) << 6 | bytes.next()? & 0x3f,
            });
        }
        String::from_utf16(&units).ok()
    }

    fn read_handle(&mut self) -> Option<&Handle> {
        let index = u32::from_be_bytes(self.read_bytes()?).checked_sub(FIRST_HANDLE)?;
        self.handles.get(index as usize)
    }

    /// The outer `None` is a parse error, and the inner one is Java's null.
    fn read_class(&mut self, depth: usize) -> Option<Option<Rc<Class>>> {
        match self.read_byte().filter(|_| depth < MAX_DEPTH)? {
            NULL => return Some(None),
            REFERENCE => {
                return if let Handle::Class(class) = self.read_handle()? {
                    Some(Some(class.clone()))
                } else {
                    None
                };
            }
            CLASS_DESCRIPTION => {}
            _ => return None,
        }
        let (name, handle) = (self.read_short_string()?, self.handles.len());
        self.handles.push(Handle::Other);
        let [.., flags, high, low] = self.read_bytes::<11>()?;
        let read_descriptor = |_| {
            let (type_code, name) = (self.read_byte()?, self.read_short_string()?);
            if matches!(type_code, b'L' | b'[') {
                self.read_value(depth + 1)?;
            }
            Some((type_code, name))
        };
        let fields = (0..u16::from_be_bytes([high, low])).map(read_descriptor).collect::<Option<_>>()?;
        self.read_annotation(depth)?;
        let parent = self.read_class(depth + 1)?;
        let superclass_count = Some(parent.as_ref().map_or(0, |parent| parent.superclass_count + 1))
            .filter(|&count| count < MAX_DEPTH)?;
        let class = Rc::new(Class { name, flags, fields, parent, superclass_count });
        self.handles[handle] = Handle::Class(class.clone());
        Some(Some(class))
    }

    fn read_value(&mut self, depth: usize) -> Option<Value> {
        let tag = self.read_byte().filter(|_| depth < MAX_DEPTH)?;
        let text = match tag {
            NULL => return Some(Value::Null),
            REFERENCE => return self.read_reference(),
            STRING => self.read_short_string()?,
            LONG_STRING => self
                .read_bytes()
                .map(u64::from_be_bytes)
                .and_then(|size| self.read_string(size.try_into().ok()?))?,
            OBJECT | ARRAY | CLASS | ENUM => return self.read_instance(tag, depth + 1),
            _ => return None,
        };
        self.handles.push(Handle::String(text.clone()));
        Some(text.into())
    }

    fn read_reference(&mut self) -> Option<Value> {
        match self.read_handle()? {
            Handle::String(text) => {
                let text = text.clone();
                self.consume_budget(text.len()).map(|()| text.into())
            }
            Handle::Object(fields) => {
                let fields = fields.clone();
                let fits =
                    fields.iter().all(|(name, text)| self.consume_optional_budget(name.len() + text.len()));
                Some(if fits { fields.iter().cloned().collect() } else { Value::Null })
            }
            Handle::Class(_) | Handle::Other => Some(Value::Null),
        }
    }

    fn read_instance(&mut self, tag: u8, depth: usize) -> Option<Value> {
        let (class, handle) = (self.read_class(depth)??, self.handles.len());
        self.handles.push(Handle::Other);
        let value = match tag {
            ENUM => json!({"name": self.read_value(depth)?}),
            ARRAY => {
                let (type_code, length) =
                    (*class.name.as_bytes().get(1)?, u32::from_be_bytes(self.read_bytes()?));
                let mut objects = Vec::new();
                for _ in 0..length {
                    objects.extend(Some(self.read_field(type_code, depth)?).filter(Value::is_object));
                }
                objects.into()
            }
            OBJECT => self.read_object(&class, depth)?,
            _ => json!({}),
        };
        if let Some(fields) = value.as_object() {
            let strings = fields.iter().filter_map(|(name, value)| Some((value.as_str()?, name)));
            self.handles[handle] =
                Handle::Object(strings.map(|(text, name)| (name.clone(), text.into())).collect());
        }
        Some(value)
    }

    fn read_object(&mut self, class: &Rc<Class>, depth: usize) -> Option<Value> {
        self.consume_budget(class.name.len() + class.superclass_count)?;
        let mut fields = Map::from_iter([("@class".to_owned(), class.name.clone().into())]);
        if class.flags & EXTERNALIZABLE != 0 {
            return self.read_annotation(depth).map(|_| fields.into());
        }
        let hierarchy: Vec<_> = std::iter::successors(Some(class), |class| class.parent.as_ref()).collect();
        let superclasses = hierarchy.iter().skip(1).map(|superclass| superclass.name.as_str());
        if class.parent.is_some() && self.consume_optional_budget(superclasses.clone().map(str::len).sum()) {
            fields.insert("@superclasses".into(), superclasses.collect());
        }
        let mut elements = Vec::new();
        for ancestor in hierarchy.into_iter().rev() {
            for (type_code, name) in &ancestor.fields {
                self.consume_budget(name.len())?;
                fields.insert(name.clone(), self.read_field(*type_code, depth)?);
            }
            let written = if ancestor.flags & HAS_WRITE_METHOD != 0 {
                self.read_annotation(depth)?
            } else {
                Vec::new()
            };
            if ancestor.name == "java.util.HashMap" {
                fields.extend(
                    written
                        .as_chunks()
                        .0
                        .iter()
                        .filter_map(|[key, value]| Some((key.as_str()?.to_owned(), value.clone()))),
                );
            } else {
                elements.extend(written);
            }
        }
        match class.name.strip_prefix("java.") {
            Some(
                "lang.Boolean" | "lang.Byte" | "lang.Short" | "lang.Integer" | "lang.Long" | "lang.Float"
                | "lang.Double",
            ) => fields.remove("value"),
            Some("util.Collections$UnmodifiableMap") => fields.remove("m"),
            Some(
                "util.ArrayList"
                | "util.LinkedList"
                | "util.HashSet"
                | "util.LinkedHashSet"
                | "util.Collections$EmptyList"
                | "util.Collections$EmptySet",
            ) => Some(elements.into()),
            // The comparator comes first.
            Some("util.TreeSet") => Some(elements.into_iter().skip(1).collect()),
            Some("util.CollSer") if fields.get("tag").is_some_and(|tag| tag != IMMUTABLE_MAP_TAG) => {
                Some(elements.into())
            }
            Some("util.Arrays$ArrayList") => fields.remove("a"),
            Some("util.Collections$SingletonList" | "util.Collections$SingletonSet") => {
                Some(json!([fields.remove("element")]))
            }
            Some(
                "util.Collections$UnmodifiableCollection"
                | "util.Collections$UnmodifiableList"
                | "util.Collections$UnmodifiableSet",
            ) => fields.remove("c"),
            _ => Some(fields.into()),
        }
    }

    fn read_field(&mut self, type_code: u8, depth: usize) -> Option<Value> {
        Some(match type_code {
            b'Z' => (self.read_byte()? != 0).into(),
            b'B' => self.read_byte()?.cast_signed().into(),
            b'S' | b'C' => i16::from_be_bytes(self.read_bytes()?).into(),
            b'I' => i32::from_be_bytes(self.read_bytes()?).into(),
            b'J' => i64::from_be_bytes(self.read_bytes()?).into(),
            b'F' => f32::from_be_bytes(self.read_bytes()?).to_string().parse::<f64>().ok()?.into(),
            b'D' => f64::from_be_bytes(self.read_bytes()?).into(),
            _ => self.read_value(depth)?,
        })
    }

    /// The objects in the output of a class's `writeObject` method.
    fn read_annotation(&mut self, depth: usize) -> Option<Vec<Value>> {
        let mut values = Vec::new();
        loop {
            let block_size = match *self.rest.first()? {
                END_OF_BLOCK => return self.read_byte().map(|_| values),
                BLOCK => usize::from(self.read_bytes::<2>()?[1]),
                LONG_BLOCK => {
                    self.read_byte().and_then(|_| self.read_bytes()).map(u32::from_be_bytes)? as usize
                }
                _ => {
                    values.push(self.read_value(depth + 1)?);
                    continue;
                }
            };
            self.rest.split_off(..block_size)?;
        }
    }
}
