# nbt with detectron2, which is not on PyPI. In a clone:
#   conda env create -f environment.yml && conda activate nbt && pip install --no-deps --no-build-isolation -e .
name: nbt
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - charset-normalizer>=3.4
  - detectron2=0.6
  - filelock>=3.12
  - h5py>=3.12
  - huggingface_hub>=1.0
  - hypothesis
  - inflect>=7
  - jinja2>=3.1
  - more-itertools>=10
  - nltk>=3.10
  - numpy>=2
  - pillow>=11.3
  - pip
  - platformdirs>=4
  - pycocoevalcap>=1.2
  - pydantic>=2.10
  - pytest
  - pytorch>=2.10
  - pyyaml>=6
  - safetensors>=0.5
  - setuptools>=77,<82 # detectron2's model zoo imports pkg_resources.
  - tensorboard>=2.18
  - threadpoolctl>=3.5
  - timm>=1.0.20
  - tokenizers>=0.22
  - torchvision>=0.25
  - tqdm>=4.66
  - transformers>=5.17,<6
  - typer>=0.20
