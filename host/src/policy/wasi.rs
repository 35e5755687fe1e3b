//! An empty WASI, for components whose language runtime imports it.
//!
//! It grants nothing and is the same in every call: no arguments, variables or directories, clocks that stand at
//! zero, and a fixed sequence for randomness. Standard output and error go to the plugin's log. The rest traps.

use wasmtime::{
    Result, StoreContextMut, bail,
    component::{
        Component, ComponentNamedList, ComponentType, Lift, Linker, LinkerInstance, Lower, Resource, ResourceType,
        types::ComponentItem,
    },
    ensure,
};

use super::imports::Call;

/// No WASI resource holds anything, so one type serves for all.
type Handle = Resource<()>;
type Streamed<T> = (Result<T, StreamError>,);

/// The most bytes that one write is invited to carry, or one request for randomness is given.
const CHUNK: u64 = 64 << 10;

#[derive(ComponentType, Lift, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    Failed(Handle),
    #[component(name = "closed")]
    Closed,
}

#[derive(ComponentType, Lower, Default)]
#[component(record)]
struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

/// Defines whatever `component` imports from WASI, in the versions that it asks for.
pub fn define(linker: &mut Linker<Call>, component: &Component) -> Result<()> {
    let engine = component.engine();
    for (import, item) in component.component_type().imports(engine) {
        let (Some(interface), ComponentItem::ComponentInstance(items)) = (import.strip_prefix("wasi:"), item.ty) else {
            continue;
        };
        let interface = interface.split_once('@').map_or(interface, |(interface, _)| interface);
        let mut instance = linker.instance(import)?;
        for (name, item) in items.exports(engine) {
            match item.ty {
                ComponentItem::Resource(_) => instance.resource(name, ResourceType::host::<()>(), |_, _| Ok(()))?,
                ComponentItem::ComponentFunc(_) => Function { instance: &mut instance, name }.define(interface)?,
                _ => {}
            }
        }
    }
    Ok(())
}

struct Function<'a, 'b> {
    instance: &'a mut LinkerInstance<'b, Call>,
    name: &'a str,
}

impl Function<'_, '_> {
    fn define(self, interface: &str) -> Result<()> {
        let handle = || (Handle::new_own(0),);
        match (interface, self.name.trim_start_matches("[method]")) {
            ("cli/environment", "get-environment") => self.gives(|()| (Vec::<(String, String)>::new(),)),
            ("cli/environment", "get-arguments") => self.gives(|()| (Vec::<String>::new(),)),
            ("cli/environment", "initial-cwd") => self.gives(|()| (None::<String>,)),
            ("filesystem/preopens", "get-directories") => self.gives(|()| (Vec::<(Handle, String)>::new(),)),
            (_, "get-terminal-stdin" | "get-terminal-stdout" | "get-terminal-stderr") => {
                self.gives(|()| (None::<Handle>,))
            }
            (_, "get-stdin" | "get-stdout" | "get-stderr") => self.gives(move |()| handle()),

            ("io/streams", "input-stream.read" | "input-stream.blocking-read") => {
                self.gives(|_: (Handle, u64)| -> Streamed<Vec<u8>> { (Err(StreamError::Closed),) })
            }
            ("io/streams", "output-stream.check-write") => self.gives(|_: (Handle,)| -> Streamed<u64> { (Ok(CHUNK),) }),
            ("io/streams", "output-stream.write" | "output-stream.blocking-write-and-flush") => {
                self.runs(|call, (_, text): (Handle, Vec<u8>)| -> Result<Streamed<()>> {
                    call.meter.write(&text).map(|()| (Ok(()),))
                })
            }
            ("io/streams", "output-stream.flush" | "output-stream.blocking-flush") => {
                self.gives(|_: (Handle,)| -> Streamed<()> { (Ok(()),) })
            }

            // Nothing ever has to be waited for.
            ("io/streams", "input-stream.subscribe" | "output-stream.subscribe") => {
                self.gives(move |_: (Handle,)| handle())
            }
            ("clocks/monotonic-clock", "subscribe-instant" | "subscribe-duration") => {
                self.gives(move |_: (u64,)| handle())
            }
            ("io/poll", "pollable.ready") => self.gives(|_: (Handle,)| (true,)),
            ("io/poll", "pollable.block") => self.gives(|_: (Handle,)| ()),
            ("io/poll", "poll") => self.gives(|(all,): (Vec<Handle>,)| ((0..all.len() as u32).collect::<Vec<_>>(),)),

            ("clocks/monotonic-clock", "now") => self.gives(|()| (0u64,)),
            ("clocks/monotonic-clock", "resolution") => self.gives(|()| (1u64,)),
            ("clocks/wall-clock", "now") => self.gives(|()| (Datetime::default(),)),
            ("clocks/wall-clock", "resolution") => self.gives(|()| (Datetime { seconds: 1, nanoseconds: 0 },)),

            (_, "get-random-u64" | "get-insecure-random-u64") => self.runs(|call, ()| Ok((call.random.u64(..),))),
            (_, "get-random-bytes" | "get-insecure-random-bytes") => self.runs(|call, (length,): (u64,)| {
                ensure!(length <= CHUNK, "it asked for {length} random bytes, and the limit is {CHUNK}");
                Ok(((0..length).map(|_| call.random.u8(..)).collect::<Vec<_>>(),))
            }),
            ("random/insecure-seed", "insecure-seed") => self.gives(|()| ((0u64, 0u64),)),

            (_, function) => {
                let cause = format!("it called {function} of wasi:{interface}, which plugins may not use");
                self.instance.func_new(self.name, move |_, _, _, _| bail!("{cause}"))
            }
        }
    }

    fn runs<P, R>(self, body: impl Fn(&mut Call, P) -> Result<R> + Send + Sync + 'static) -> Result<()>
    where
        P: ComponentNamedList + Lift + 'static,
        R: ComponentNamedList + Lower + 'static,
    {
        self.instance.func_wrap(self.name, move |mut store: StoreContextMut<Call>, input| body(store.data_mut(), input))
    }

    fn gives<P, R>(self, body: impl Fn(P) -> R + Send + Sync + 'static) -> Result<()>
    where
        P: ComponentNamedList + Lift + 'static,
        R: ComponentNamedList + Lower + 'static,
    {
        self.runs(move |_, input| Ok(body(input)))
    }
}
