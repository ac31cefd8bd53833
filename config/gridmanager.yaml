# Settings for gridmanager. Every value here is the default, so keep only what you change.
# Install as /etc/gridmanager/gridmanager.yaml, and try it with: gridmanager check
# A duration is a number of seconds, or a text such as 500ms, 30s, 5m, 1h30m or 7d.
# A reload applies every change except those marked (restart).
# A setting that is commented out takes its value from HTCondor's for the stock gridmanager, if you have set that.

mode: observe             # observe: change nothing anywhere. manage: be the gridmanager for these jobs. (restart)
grid_types: [condor]      # add arc for ARC CEs, slurm for batch slurm (restart; in manage mode, also condor-config)
state_dir: null           # null is /var/lib/gridmanager, or the XDG state folder for an ordinary user (restart)
group_by: null            # a job attribute, such as GlideinEntryName; its value is the job's group

local:
  schedd: null            # a name; null is this host's schedd (restart)
  constraint: "true"      # which jobs are ours, such as 'Owner == "alice"' (restart)
  # interval: 5s          # how soon a change in the local queue is noticed
  full_interval: 10m      # a full read of the local queue, as a safety net

poll:
  # interval: 60s         # one status query for each site
  probe_interval: 5s      # a small query for news between polls; null turns probes off
  timeout: 30s            # a hard deadline for any one query
  stale_after: 15m        # manage: set CurrentStatusUnknown after this long without news of a job
  usage_interval: 15m     # manage: how often a running job's usage is copied back
  # forget_after: 1h      # keep watching a site for orphans this long after its last job

ping:
  # interval: 5s          # how soon a failing schedd is tried again; doubles, with jitter,
  # max_interval: 2m      # up to this

submit:                   # manage mode only
  # max_jobs: 10000       # at one resource
  max_idle: null          # waiting at one resource, or in one group there; null is no limit
  max_held: null          # no more are sent while this many are held there
  site_max_jobs: null     # at one site, shared fairly among all owners and credentials
  # transfer_timeout: 8h  # a deadline for sending input or fetching output
  stall_timeout: 2m       # a transfer that moves no data for this long is cut off and narrowed down to its job
  retry_delay: 10s        # before a failed job or step is tried again; doubles up to 10m

failover:                 # manage mode only, for jobs with GridAlternatives
  after_down: 10m         # then warn about jobs that are stranded at a down site
  after_idle: null        # move a job that has been idle at a site this long; null is never
  max_moves: 3            # automatic moves of one job away from a site where it waits

quality:                  # verdicts on whether a site runs our jobs
  window: 1h              # they look back this far
  min_jobs: 10            # no verdict on fewer outcomes
  bad_share: 0.8          # this share failed, lost or held makes a site degraded
  flaky_share: 0.25       # this share makes it flaky, if the same owners' jobs do clearly better elsewhere
  short_run: null         # a shorter run counts as a failure, whatever its exit code
  stalled_after: 6h       # jobs have waited this long, and none has started in that time
  throttle: false         # manage: send a degraded site only a few trial jobs until those succeed

# Recurring drains, in the host's time zone. An entry may also name an owner or a group.
downtimes:
#  - match: "ce*.example.org"
#    cron: "0 8 * * tue"
#    duration: 4h
#    reason: weekly maintenance

# Downtimes that sites announce. An outage of a CE drains it. A source is a URL or the path of a file.
downtime_feeds:
#  - format: topology
#    source: https://topology.opensciencegrid.org/rgdowntime/xml
#    interval: 15m
#  - format: gocdb
#    source: https://goc.egi.eu/gocdbpi/public/?method=get_downtime

credentials:
  # warn_before: 10m      # warn this long before a token or proxy expires
  hold_after: 1h          # manage: hold a job whose credential has been refused this long

limits:
  jobs: 1000000
  sites: 2000
  groups: 2000            # values of group_by
  reply: 500000           # ads in one reply

# Overrides of poll, ping, submit, failover and quality. The first match wins.
resources:
#  - match: "ce*.example.org"
#    poll: {interval: 5m, probe_interval: null}
#    submit: {max_jobs: 2000}

log:
  level: info             # debug, info, warning or error
  format: text            # or json
  file: null              # null is stderr; a file survives logrotate
  jobs: auto              # sums up routine changes when they come thick; each: never; summary: always

metrics:
  listen: null            # such as 127.0.0.1:9745 or "[::1]:9745" (restart)

history:
  keep: 7d                # events
  keep_totals: 400d       # the hourly totals behind `gridmanager report`
  max_size: 4GB           # past it the oldest events go early, with a warning

# Commands that get events as JSON lines on their stdin. No shell is involved.
hooks:
#  - events: [resource_down, job_missing]
#    command: [/usr/local/bin/page-someone, --team, grid]
#    timeout: 30s
