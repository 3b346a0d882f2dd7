//! Plans a job, and has its agents claim the devices. If another job was quicker, it plans again.

use std::time::{Duration, Instant};

use podrun_devices::claims::Wanted;
use podrun_layout::{Inventory, Request};

use super::seating::{Access, Obstacle, Reservation, Seating, Stock, seat};
use super::{Setup, cannot_start};
use crate::agents::Agents;
use crate::protocol::{News, Offer, Order};
use crate::{Outcome, speech};

const WAITING_PERIOD: Duration = Duration::from_millis(200);
/// Jobs that collide each pause for a random time up to this, so that one gets ahead.
const MAX_BACKOFF_MILLIS: u64 = 30;
/// After so many collisions, a GPU is held in a way that we cannot see.
const MAX_COLLISIONS: usize = 100;
/// A waiting job reads the partitions this often, which may take a login.
const READING_PERIOD: Duration = Duration::from_secs(2);

impl Setup<'_> {
    pub(super) fn take(
        &self,
        request: Request,
        access: &Access,
        claims: bool,
        (agents, offers): (&mut Agents, &mut [(usize, Offer)]),
        warnings: &mut Vec<String>,
    ) -> Result<Seating, Outcome> {
        let (start, mut collisions, mut has_told) = (Instant::now(), 0, false);
        let (mut others, mut last_reading) = (reservations(access, offers, warnings)?, start);
        loop {
            let pause = match self.plan(request, access, offers, &others) {
                Ok((seating, _)) if !claims => return Ok(seating),
                Ok((seating, wanted)) => {
                    let reset = access.partition.as_ref().filter(|_| access.resets);
                    let order = |place: usize| {
                        Order::Claim(wanted[place].clone(), reset.map(|one| one.id.clone()))
                    };
                    if let Some(ended) = self.order_claims(agents, offers, order)? {
                        warnings.extend((ended > 0).then(|| {
                            format!("dead jobs had left {ended} processes, which were ended")
                        }));
                        return Ok(seating);
                    }
                    collisions += 1;
                    let chance = podrun_net::random_id().map_err(cannot_start)?;
                    Duration::from_millis(chance % MAX_BACKOFF_MILLIS)
                }
                Err(Obstacle::Busy(why)) if claims && start.elapsed() < access.patience => {
                    if !std::mem::replace(&mut has_told, true) {
                        speech::say(&format!("podrun: waiting, since {why}\n"));
                    }
                    collisions = 0;
                    WAITING_PERIOD
                }
                Err(Obstacle::Busy(why)) => return Err(busy(&why, access)),
                Err(Obstacle::Lasting(why)) => return Err(Outcome::failure(2, why)),
            };
            if collisions > MAX_COLLISIONS {
                return Err(busy("another program holds the lock of a GPU or partition", access));
            }
            // Two jobs that each hold a part would otherwise wait for each other.
            self.order_claims(agents, offers, |_| Order::Look)?;
            self.round(0).pause(agents, pause)?;
            self.order_claims(agents, offers, |_| Order::Look)?;
            if last_reading.elapsed() > READING_PERIOD {
                (others, last_reading) = (reservations(access, offers, warnings)?, Instant::now());
            }
        }
    }

    fn plan(
        &self,
        request: Request,
        access: &Access,
        offers: &[(usize, Offer)],
        others: &[Reservation],
    ) -> Result<(Seating, Vec<Wanted>), Obstacle> {
        let mut stocks = Vec::new();
        for (index, Offer { inventory, held, .. }) in offers {
            let (listed, machine) = (&self.hosts.list[*index], &*inventory.name);
            let inventory =
                Inventory { name: listed.name.clone(), slots: listed.slots, ..inventory.clone() };
            let mut stock = Stock { inventory, machine, held };
            if let Some(Reservation { name, id, hosts }) = &access.partition {
                if let Some(holder) = held.holder(id) {
                    let host = &listed.name;
                    let why = format!("{holder} has a job on partition {name}, on host {host}");
                    return Err(Obstacle::Busy(why));
                }
                if self.uses_gpus || hosts[*index].gpus.is_empty() {
                    stock.keep_to(name, &hosts[*index])?;
                }
            }
            stocks.push(stock);
        }
        let seating = seat(request, (offers.len(), self.hosts.list.len()), &stocks, others)?;
        let wanted = |stock: &Stock<'_>| {
            let mut wanted = stock.wanted(&seating.layout);
            wanted.exclusive.splice(..0, access.partition.iter().map(|one| one.id.clone()));
            wanted
        };
        let wanted = stocks.iter().map(wanted).collect();
        Ok((seating, wanted))
    }

    /// Gives each host the order for its place. If all succeed, returns how many processes they
    /// have ended. The offers of the others are brought up to date.
    pub(crate) fn order_claims(
        &self,
        agents: &mut Agents,
        offers: &mut [(usize, Offer)],
        order: impl Fn(usize) -> Order,
    ) -> Result<Option<usize>, Outcome> {
        offers
            .iter()
            .enumerate()
            .for_each(|(place, (index, _))| agents.order(*index, &order(place)));
        let pick = |_, news| if let News::Claimed(answer) = news { Some(answer) } else { None };
        let answers = self.round(0).collect(agents, None, |_, _| (), pick)?.given;
        let mut ended = Some(0);
        for ((_, offer), (_, answer)) in offers.iter_mut().zip(answers) {
            match answer {
                Ok(count) => ended = ended.map(|so_far| so_far + count),
                Err(held) => (offer.held, ended) = (held, None),
            }
        }
        Ok(ended)
    }
}

/// Cores are never a reason to refuse, so a job on them goes on without the store.
fn reservations(
    access: &Access,
    offers: &[(usize, Offer)],
    warnings: &mut Vec<String>,
) -> Result<Vec<Reservation>, Outcome> {
    match access.others.as_ref().map_or(Ok(Vec::new()), |read| read()) {
        Err(failure) if offers.iter().all(|(_, offer)| offer.inventory.gpus.is_empty()) => {
            warnings.extend(failure.cause);
            Ok(Vec::new())
        }
        read => read,
    }
}

fn busy(why: &str, access: &Access) -> Outcome {
    let fix = match (access.patience_option, access.patience.is_zero()) {
        (Some(option), true) => format!("add {option}, or try again later"),
        (Some(option), false) => format!("raise {option}, or try again later"),
        (None, _) => "try again later".into(),
    };
    Outcome::failure(1, format!("{why}; {fix}"))
}
