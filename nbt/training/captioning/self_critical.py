"""Self-critical sequence training (Rennie et al. 2017). A sample of the task is one image.

The model draws S captions per image, and each one's baseline is the mean reward of the others (Luo 2020).

CIDEr against five references has high variance, and the policy overfits to it. To reduce the variance,
`self_critical.imagined` captions sampled from the initial model are added to each image's references.
"""

import copy
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from more_itertools import chunked, flatten, interleave_longest
from torch import Tensor
from tqdm import tqdm

from nbt.data.regions import RegionBatch, select_regions
from nbt.data.targets import match_regions
from nbt.decoding.detokenization import decode_text
from nbt.decoding.sampling import sample_captions
from nbt.decoding.step import NO_REGION
from nbt.errors import NbtError
from nbt.metrics.objects import find_unambiguous_categories
from nbt.models.base import CaptionModel
from nbt.text.vocabulary import END
from nbt.training.captioning.base import CaptioningTask
from nbt.training.captioning.examples import Example, select_confident_regions
from nbt.training.captioning.initialization import initialize_model
from nbt.training.captioning.reward import CaptionReward, RewardTarget, SampledCaption
from nbt.training.config import SelfCriticalConfig
from nbt.training.task import TaskInputs

_SYNTHETIC_BATCH_SIZE = 16  # images


class SelfCriticalBatch(NamedTuple):
    regions: RegionBatch
    example_indices: list[int]

    def to(self, device: torch.device) -> "SelfCriticalBatch":
        return SelfCriticalBatch(self.regions.to(device), self.example_indices)


class SelfCriticalTask(CaptioningTask[SelfCriticalBatch]):
    """The vocabulary stays the initial model's, because sampling would never produce a new word."""

    def __init__(self, inputs: TaskInputs) -> None:
        if inputs.base is None:
            raise NbtError("self-critical training needs an initial model, but none was given; name a trained model")
        super().__init__(inputs)
        self.vocabulary = inputs.base.network.vocabulary
        self._settings = self._config.self_critical or SelfCriticalConfig()
        self._max_words = self._config.data.max_words or self._config.model.max_words

        examples = self._select_examples()
        references = [example.row.record.captions for example in examples]
        caption_count = sum(map(len, references))
        self._set_examples(examples, {"photos": Counter(records=len(examples), captions=caption_count)})
        self.sample_weights = np.ones(len(examples))
        self.samples_per_epoch = len(examples)
        self._reward = CaptionReward(references, self._region_source.lexicon, self._settings.prices)
        self._synthetic_references: list[list[str]] = [[] for _ in examples]

    def build_model(self) -> CaptionModel:
        model_config = self._build_model_config(self._max_words)
        return initialize_model(model_config, self.vocabulary, self._channels, self._config.seed, self._base_network)

    def prepare_training(self) -> None:
        """Sample the synthetic references, sharded over the processes. They depend only on the seed."""
        if not self._settings.imagined:
            return
        assert self._base_network is not None
        context = self._inputs.context
        network = copy.deepcopy(self._base_network).to(context.device)
        batches = list(chunked(range(len(self.examples)), _SYNTHETIC_BATCH_SIZE))
        shard = batches[context.rank :: context.world_size]
        cuda_devices = [context.device] if context.device.type == "cuda" else []
        with torch.random.fork_rng(cuda_devices), torch.no_grad():
            progress_bar = tqdm(shard, "Sampling synthetic references", disable=not context.is_main_process)
            shard_references = [self._sample_synthetic_references(network, indices) for indices in progress_bar]
        all_shards = context.all_gather_object(shard_references)
        self._synthetic_references = list(flatten(interleave_longest(*all_shards)))

    def collate_batch(self, sample_indices: np.ndarray) -> SelfCriticalBatch:
        regions = self._collate_regions([self.examples[index] for index in sample_indices])
        return SelfCriticalBatch(regions, sample_indices.tolist())

    def compute_loss(self, model: CaptionModel, batch: SelfCriticalBatch) -> Tensor:
        """Return the negative mean reward, with the REINFORCE estimate as its gradient."""
        count = self._settings.samples
        captions, log_probs = self._sample_captions(model, batch, count, self._settings.temperature)
        targets = [self.build_reward_target(index) for index in batch.example_indices]
        rewards = torch.from_numpy(self._reward.compute_rewards(captions, targets)).to(log_probs)  # [B, S]
        advantages = (rewards - rewards.mean(1, keepdim=True)) * count / (count - 1)
        objective = (advantages.flatten() * log_probs).mean()
        return objective.detach() - objective - rewards.mean()

    def build_reward_target(self, example_index: int) -> RewardTarget:
        """Without exhaustive box annotations, the confident detections serve as the ground truth."""
        row, regions = self.examples[example_index]
        source = self._region_source
        is_exhaustive = row.record.has_exhaustive_boxes
        ground_truth = source.get_ground_truth(row) if is_exhaustive else select_confident_regions(regions)
        expected_categories = find_unambiguous_categories(row.record.captions, source.lexicon.find_object_mentions)
        is_matched = match_regions(regions, ground_truth, source.get_region_labels(row)).any(1)
        is_unannotated = np.array([label in source.get_noun_categories(row.store) for label in regions.labels], bool)
        return RewardTarget(
            references=(*row.record.captions, *self._synthetic_references[example_index]),
            present_categories=expected_categories | set(ground_truth.labels),
            expected_categories=expected_categories,
            countable_labels=ground_truth.labels if is_exhaustive else (),
            correct_regions=is_matched | is_unannotated,
        )

    def _select_examples(self) -> list[Example]:
        min_captions = self._settings.min_captions
        region_labels = self.vocabulary.categories.keys() - set(self._inputs.split.held_out)
        examples = []
        for row in self._training_rows:
            if row.has_image and len(row.record.captions) >= min_captions:
                candidates = self._region_source.read_candidates(row)
                examples.append(Example(row, select_regions(candidates, self._config.model.regions, region_labels)))
        if not examples:
            raise NbtError(
                f"{self._inputs.stores[0].path}: no training image has {min_captions} or more captions; "
                "add a store that has some, or lower self_critical.min_captions"
            )
        return examples

    def _sample_synthetic_references(self, network: CaptionModel, example_indices: list[int]) -> list[list[str]]:
        torch.manual_seed(self._config.seed + example_indices[0])
        batch = self.collate_batch(np.array(example_indices)).to(self._inputs.context.device)
        captions, _ = self._sample_captions(network, batch, self._settings.imagined, temperature=1)
        return [[caption.text for caption in image_captions] for image_captions in captions]

    def _sample_captions(
        self, model: CaptionModel, batch: SelfCriticalBatch, count: int, temperature: float
    ) -> tuple[list[list[SampledCaption]], Tensor]:
        """Return `count` captions per image, and their log-probabilities [B * count].

        Dropout is off, so that the policy is the one that decoding uses.
        """
        regions = [self.examples[index].regions for index in batch.example_indices]
        samples = sample_captions(model.eval(), batch.regions, regions, count, temperature, self._max_words)
        captions = []
        for token_ids, region_indices in zip(samples.tokens.tolist(), samples.regions.tolist(), strict=True):
            slot_regions = tuple(index for index in region_indices if index != NO_REGION)
            captions.append(SampledCaption(decode_text(self.vocabulary, token_ids), slot_regions, token_ids[-1] == END))
        return list(chunked(captions, count)), samples.log_prob
