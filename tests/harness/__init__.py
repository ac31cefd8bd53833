"""What the tests on real pools share.

- `arc`: the same for ARC CEs as `desk`.
- `desk`: a user's folder, whose jobs count their runs, and an access point in manage mode that has one.
- `queues`: HTCondor's numbers, and waiting for a queue to look a certain way.
- `seeding`: queues as a gridmanager would have left them, for tests of observe mode.
- `services`: starting the service, and reading its log and its answers.
- `terminal`: commands on a terminal.
"""
