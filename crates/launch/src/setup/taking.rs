//! Plans a job, and has its agents claim the devices. If another job was quicker, it plans again.

use std::time::{Duration, Instant};

use podrun_devices::claims::Wanted;
use podrun_layout::text::counted;
use podrun_layout::{Inventory, Request};

use super::seating::{Access, Obstacle, Reservation, Seating, Stock, seat};
use super::{Setup, cannot_start};
use crate::agents::Agents;
use crate::protocol::{News, Offer, Order};
use crate::{Outcome, refusal, speech};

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
        // A job's own partition has just been read, and no other had its GPUs then.
        let mut others = match access.partition {
            Some(_) => Vec::new(),
            None => reservations(access, offers, warnings)?,
        };
        let (mut last_reading, mut has_waited_since) = (start, false);
        loop {
            let pause = match self.plan(request, access, offers, &others) {
                Ok((seating, _)) if !claims => return Ok(seating),
                Ok(_) if has_waited_since => {
                    (others, has_waited_since) = (reservations(access, offers, warnings)?, false);
                    continue;
                }
                Ok((seating, wanted)) => {
                    let reset = access.partition.as_ref().filter(|_| access.resets);
                    let order = |place: usize| {
                        Order::Claim(wanted[place].clone(), reset.map(|one| one.id.clone()))
                    };
                    if let Some(ended) = self.order_claims(agents, offers, order)? {
                        warnings.extend((ended > 0).then(|| {
                            format!("ended {} that dead jobs had left", counted(ended, "process"))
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
                    (collisions, has_waited_since) = (0, true);
                    WAITING_PERIOD
                }
                Err(Obstacle::Busy(why)) => return Err(busy(&why, access, &others)),
                Err(Obstacle::Lasting(why)) => return Err(refusal(why)),
            };
            if collisions > MAX_COLLISIONS {
                let why = "another program holds the lock of a GPU or partition";
                return Err(busy(why, access, &[]));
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
            let mut stock = Stock { inventory, machine, held, partition: None };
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

/// Those to keep off. Cores are no reason to refuse, so a job on them goes on without the store.
fn reservations(
    access: &Access,
    offers: &[(usize, Offer)],
    warnings: &mut Vec<String>,
) -> Result<Vec<Reservation>, Outcome> {
    let mut all = match access.reader.as_ref().map_or(Ok(Vec::new()), |read| read()) {
        Err(failure) if offers.iter().all(|(_, offer)| offer.inventory.gpus.is_empty()) => {
            warnings.extend(failure.cause);
            Vec::new()
        }
        read => read?,
    };
    let Some(own) = &access.partition else { return Ok(all) };
    // One that is gone was made for the job before ours. Its GPUs serve until another has them.
    if all.extract_if(.., |one| one.id == own.id).any(|now| !now.covers(own)) {
        let why =
            format!("partition {} lost devices while the job waited; start it again", own.name);
        return Err(Outcome::failure(1, why));
    }
    all.iter_mut().flat_map(|one| &mut one.hosts).for_each(|host| host.cores.clear());
    Ok(all)
}

fn busy(why: &str, access: &Access, others: &[Reservation]) -> Outcome {
    let has_gpus = others.iter().flat_map(|one| &one.hosts).any(|host| !host.gpus.is_empty());
    let first = if has_gpus && access.partition.is_none() { "name a partition, " } else { "" };
    let fix = match (access.patience_option, access.patience.is_zero()) {
        (Some(option), true) => format!("add {option}, or try again later"),
        (Some(option), false) => format!("raise {option}, or try again later"),
        (None, _) => "try again later".into(),
    };
    Outcome::failure(1, format!("{why}; {first}{fix}"))
}
