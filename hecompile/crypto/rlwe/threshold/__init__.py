"""Threshold keys with no dealer: any t of n members decrypt, and fewer learn nothing.

The protocols are those of Mouchet, Troncoso-Pastoriza, Bossuat and Hubaux (2021), with the Shamir
sharing of Mouchet, Bertrand and Hubaux (2023). The joint secret is the sum of the members' own.

Each module holds one member's steps, and the public step that joins their results. `committee`
plays every member in one process, and so shows the order. Moving messages is the caller's job.
"""
