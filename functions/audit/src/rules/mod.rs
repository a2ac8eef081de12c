//! Pod capacity and subnet fragmentation: what AWS shows of neither.

mod capacity;
mod cni;
mod finding;
mod leaks;
mod placement;
mod subnet;
mod unjudged;

pub use capacity::{Capacity, Networking};
pub use cni::Cni;
pub use finding::{Cluster, Inventory, Report, ZoneFit, audit};
pub use leaks::Origin;
pub use placement::Placement;
pub use subnet::{Block, Blocking, SubnetReport};
