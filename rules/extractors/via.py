"""The `via` extractor, which proposes input boxes and proves output bounds in them by validity interval analysis."""

import numpy as np

from ...learner.imitation.dataset import ImitationDataset
from ...learner.imitation.decision_tree import fit_tree, iter_leaf_regions
from ...learner.imitation.rounding import round_output_value
from ...learner.policies import RuleList
from ..base import ExtractorOutput
from ..boxes import Box, build_box_conditions, compute_box_mask, fit_rules_from_boxes, round_box
from ..networks import obtain_network
from ..proofs import NetworkVerifier, ValueRange, format_range, round_range_outward

MAX_RULES = 16
# A proof is reported if it confines an output to at most this fraction of its range.
_MAX_OUTPUT_RANGE_FRACTION = 0.25


class ViaExtractor:
    """An extractor that fits boxes with near-constant network outputs, and proves output bounds within them."""

    def extract(self, dataset: ImitationDataset) -> ExtractorOutput:
        dataset.select_target_signature()
        network, network_notes = obtain_network(dataset, "via")
        inputs = dataset.turns.inputs
        self._verifier = NetworkVerifier(network, dataset.teacher_input_ranges)
        self._dataset = dataset
        for _ in range(3):
            boxes = self._propose_boxes()
            rules = fit_rules_from_boxes(dataset, boxes, MAX_RULES)
            dataset.collect_turns(RuleList(dataset.signature, [rules]))
        largest_boxes = sorted(boxes, key=lambda box: -compute_box_mask(box, inputs).sum())[:4]
        notes = (*map(self._prove_sufficient_condition, largest_boxes), *self._prove_necessary_conditions())
        return ExtractorOutput(RuleList(dataset.signature, [rules]), (*network_notes, *notes))

    def _propose_boxes(self) -> list[Box]:
        """Return the leaf regions of a tree fitted to the dataset, in which the outputs are nearly constant."""
        dataset = self._dataset
        tree = fit_tree(dataset.target_signature, dataset.turns.inputs.T, dataset.targets, MAX_RULES, 5)
        return [round_box(dataset, bounds) for bounds, _ in iter_leaf_regions(tree)]

    def _prove_sufficient_condition(self, box: Box) -> str:
        """Shrink `box` towards its median, most influential inputs first, until an output is bounded; return a note."""
        verifier = self._verifier
        network = verifier.network
        input_names = verifier.input_names
        inputs = self._dataset.turns.inputs
        covered_inputs = inputs[:, compute_box_mask(box, inputs)]
        layers = network.output_weights[0], network.hidden_weights[0]
        input_importance = sum(np.abs(weights[:, : len(input_names)]).sum(axis=0) for weights in layers)
        sorted_indices = np.argsort(-input_importance * np.ptp(verifier.input_domain, axis=1) / network.scaling.scale)
        input_ranges: dict[str, ValueRange] = {}
        for quantile in (0, 0.05, 0.15, 0.3) if covered_inputs.size else ():
            for input_index in sorted_indices:
                values = covered_inputs[input_index].astype(float)
                value_range = np.quantile(values, [quantile, 1 - quantile], method="nearest")
                input_scale = self._dataset.input_scales[input_index]
                input_ranges[input_names[input_index]] = round_range_outward(value_range, 2, input_scale)
                if guarantee := verifier.format_guarantee(input_ranges, _MAX_OUTPUT_RANGE_FRACTION):
                    proven_box = {input_names.index(name): bounds for name, bounds in input_ranges.items()}
                    coverage = compute_box_mask(proven_box, inputs).mean()
                    condition_text = _format_conjunction(input_ranges)
                    return f"Proven sufficient: IF {condition_text} THEN {guarantee}   ({coverage:.1%} of turns)"
        condition_text = " AND ".join(map(str, build_box_conditions(input_names, box)))
        return f"No proof was found within {condition_text or 'the ranges seen'}"

    def _prove_necessary_conditions(self) -> list[str]:
        """Return notes on the input ranges necessary for each choice, and for each end of a continuous output."""
        lines = []
        for name, output in self._dataset.signature.outputs.items():
            low, high = (
                round_output_value(output, float(output.denormalize_values(np.array(fraction))))
                for fraction in (0.1, 0.9)
            )
            tail_ranges = [(output.low, low), (high, output.high)]
            for output_range in [(choice, choice) for choice in output.choices] or tail_ranges:
                necessary_ranges = self._verifier.compute_necessary_ranges({}, {name: output_range})
                output_text = format_range(name, output_range)
                if necessary_ranges is None:
                    lines.append(f"Proven: never {output_text}")
                elif necessary_ranges:
                    condition_text = _format_conjunction(necessary_ranges)
                    lines.append(f"Proven necessary, not sufficient: ONLY IF {condition_text} THEN {output_text}")
        return lines or ["The backward pass ruled out no range of a single input."]


def _format_conjunction(ranges: dict[str, ValueRange]) -> str:
    return " AND ".join(format_range(name, value_range) for name, value_range in ranges.items())
