"""Merging of contacts from different frames or files that have the same geographic position."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from syn2real.structures.scenes import Contact

MERGE_DISTANCE_M = 2.0
EARTH_RADIUS_M = 6_371_000


def merge_sightings(contacts: list[Contact]) -> list[Contact]:
    """Return the highest-scoring contact of each object, in input order, with `sightings` summed.

    Contacts within `MERGE_DISTANCE_M` are one object, unless they come from the same frame.

    Args:
        contacts: Contacts of all files. Those without a position are never merged.
    """
    located_indices = [index for index, contact in enumerate(contacts) if contact.measurement.latitude is not None]
    if not located_indices:
        return contacts
    latitude, longitude = np.radians(
        np.array(
            [[contacts[index].measurement.latitude, contacts[index].measurement.longitude] for index in located_indices]
        )
    ).T
    points = EARTH_RADIUS_M * np.stack(
        [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], 1
    )
    pairs = KDTree(points).query_pairs(MERGE_DISTANCE_M, output_type="ndarray")
    distances = np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
    clusters = {index: [index] for index in located_indices}
    for first, second in pairs[np.argsort(distances, kind="stable")].tolist():  # nearest pairs first
        first_cluster, second_cluster = clusters[located_indices[first]], clusters[located_indices[second]]
        if not {contacts[index].frame_index for index in first_cluster} & {
            contacts[index].frame_index for index in second_cluster
        }:
            first_cluster += second_cluster
            clusters |= dict.fromkeys(second_cluster, first_cluster)
    return [
        replace(contact, sightings=sum(contacts[member].sightings for member in cluster))
        for index, contact in enumerate(contacts)
        if index == max(cluster := clusters.get(index, [index]), key=lambda member: contacts[member].instance.score)
    ]
