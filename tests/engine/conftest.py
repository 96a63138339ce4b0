import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.checkpoints import tiny_checkpoint
from tests.engine.driver import MERGES, SPECIAL, VOCABULARY


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny random model, with a byte-level tokenizer that is smaller than its vocabulary."""
    folder = tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"), vocab_size=VOCABULARY)
    names = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def checkpoints(llama, tmp_path_factory):
    folders = {"llama": llama}

    def checkpoint(family):
        if family not in folders:
            folders[family] = tiny_checkpoint(family, tmp_path_factory.mktemp(family))
        return folders[family]

    return checkpoint
