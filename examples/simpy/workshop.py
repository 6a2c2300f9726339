"""A SimPy workshop in which decisions occur at events, not at fixed time steps. Requires the `examples` extra.

Jobs arrive at random. Each is routed to the fast machine's queue, the slow machine's queue or a contractor. A job costs
1 per hour in the workshop, or 4 if it is urgent. The contractor charges a fixed price per job.
"""

import random

import simpy

from turnlink.bridge import episodes

FAST, SLOW, CONTRACTOR = range(3)
MACHINE_SPEEDS = {FAST: 1.0, SLOW: 0.4}  # units of work per hour
URGENT_PROBABILITY = 0.25
URGENT_HOURLY_COST = 4
CONTRACTOR_PRICE = 9
JOB_COUNT = 60


class Workshop:
    """One episode, in which jobs arrive at a mean rate of `load` per hour."""

    def __init__(self, episode, load=1.3):
        self.episode = episode
        self.arrival_rate = load
        self.env = simpy.Environment()
        self.rng = random.Random(episode.seed)
        self.machines = {machine: simpy.Resource(self.env) for machine in MACHINE_SPEEDS}
        self.backlog_hours = dict.fromkeys(MACHINE_SPEEDS, 0.0)  # planned hours of each machine's unfinished jobs
        self.hourly_cost = 0.0  # summed over the jobs in the workshop
        self.total_cost = 0.0
        self.reported_cost = 0.0  # the part of `total_cost` that rewards have already reported
        self.last_accrual_time = 0.0
        self.outsourced_count = 0

    def accrue_cost(self):
        """Add the cost incurred since the previous call to `total_cost`."""
        self.total_cost += self.hourly_cost * (self.env.now - self.last_accrual_time)
        self.last_accrual_time = self.env.now

    def observe_state(self, job_size, is_urgent):
        """Return the columns for an arriving job. The reward is minus the cost incurred since the previous call."""
        self.accrue_cost()
        reward = self.reported_cost - self.total_cost
        self.reported_cost = self.total_cost
        return {
            "size": job_size,
            "urgent": is_urgent,
            "fast_hours": self.backlog_hours[FAST],
            "slow_hours": self.backlog_hours[SLOW],
            "hourly_cost": self.hourly_cost,
            "reward": reward,
        }

    def generate_jobs(self):
        """Create jobs at random intervals, and route each one as the policy decides. This is a SimPy process."""
        for _ in range(JOB_COUNT):
            yield self.env.timeout(self.rng.expovariate(self.arrival_rate))
            # Sample every value whatever the route, so that all policies get the same jobs from a seed.
            job_size = self.rng.expovariate(1)
            duration_multiplier = self.rng.uniform(0.7, 1.3)
            is_urgent = self.rng.random() < URGENT_PROBABILITY
            # Simulation time does not advance while `decide` blocks.
            route = int(self.episode.decide(**self.observe_state(job_size, is_urgent))["route"][0])
            if route == CONTRACTOR:
                self.total_cost += CONTRACTOR_PRICE
                self.outsourced_count += 1
            else:
                planned_hours = job_size / MACHINE_SPEEDS[route]
                hourly_cost = URGENT_HOURLY_COST if is_urgent else 1
                self.env.process(self.run_job(route, planned_hours, planned_hours * duration_multiplier, hourly_cost))

    def run_job(self, machine, planned_hours, actual_hours, hourly_cost):
        """Queue for `machine`, then occupy it for `actual_hours`. This is a SimPy process."""
        self.backlog_hours[machine] += planned_hours
        self.hourly_cost += hourly_cost
        with self.machines[machine].request() as request:
            yield request
            yield self.env.timeout(actual_hours)
        self.accrue_cost()
        self.backlog_hours[machine] -= planned_hours
        self.hourly_cost -= hourly_cost

    def run_episode(self):
        self.env.process(self.generate_jobs())
        self.env.run()
        self.episode.finish(
            self.observe_state(job_size=0, is_urgent=False),
            cost=self.total_cost / JOB_COUNT,
            sent_out=self.outsourced_count / JOB_COUNT,
            hours=self.env.now,
        )


for episode in episodes(
    name="workshop",
    agents=["size", "urgent", "fast_hours", "slow_hours", "hourly_cost", "reward"],
    reward="reward",
    parameters={
        "route": {"choices": [FAST, SLOW, CONTRACTOR], "labels": ["fast", "slow", "contractor"], "default": FAST}
    },
    factors={"load": {"low": 0.1, "high": 5}},
    outcomes=["cost", "sent_out", "hours"],
    about=(
        "Jobs arrive at a workshop at random, and a policy routes each to a fast machine, a slow one or a contractor. "
        "A job costs 1 per hour in the workshop, or 4 if it is urgent. The contractor charges 9 per job."
    ),
    meanings={
        "size": {"meaning": "the time that the arriving job is planned to take on the fast machine", "unit": "hours"},
        "urgent": {"meaning": "1 if the arriving job is urgent, else 0", "low": 0, "high": 1},
        "fast_hours": {"meaning": "the planned time of the fast machine's unfinished jobs", "unit": "hours"},
        "slow_hours": {"meaning": "the planned time of the slow machine's unfinished jobs", "unit": "hours"},
        "hourly_cost": "the cost per hour of all jobs in the workshop",
        "reward": "minus the cost incurred since the previous decision",
        "route": "where the arriving job goes",
        "load": {"meaning": "the mean arrival rate", "unit": "jobs an hour"},
        "cost": {"meaning": "the mean cost of a job", "low": 0},
        "sent_out": {"meaning": "the fraction of jobs that went to the contractor", "low": 0, "high": 1},
        "hours": {"meaning": "the time until the last job was finished", "unit": "hours"},
    },
):
    Workshop(episode, **episode.factors).run_episode()
