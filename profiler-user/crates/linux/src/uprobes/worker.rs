//! The worker process that finds where to place uprobes in a file.

use bpfprof_binary::Image;
use bpfprof_binary::probes::{self, Allocator, FunctionError, Site};
use serde::{Deserialize, Serialize};

use crate::worker::broker;

pub const SUBCOMMAND: &str = "probe-worker";

/// Each request is about the file that the broker opens.
#[derive(Serialize, Deserialize)]
pub(super) enum SiteRequest {
    Allocator,
    Function(String),
    Interpreter,
}

#[derive(Serialize, Deserialize)]
pub(super) enum SiteResponse {
    Allocator(Allocator),
    Function(Result<Vec<Site>, FunctionError>),
    Interpreter(String),
}

pub fn serve() -> anyhow::Result<()> {
    crate::worker::serve(|request, _| {
        let image = broker::open(&()).and_then(Image::map).ok().filter(probes::is_native)?;
        match request {
            SiteRequest::Allocator => probes::allocator(&image).map(SiteResponse::Allocator),
            SiteRequest::Function(name) => {
                Some(SiteResponse::Function(probes::function(&image, &name)))
            }
            SiteRequest::Interpreter => probes::interpreter(&image).map(SiteResponse::Interpreter),
        }
    })
}
