from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="ignite-lm",
    version="0.2.0",
    description="Train small and mid-sized language models on PyTorch-Ignite.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["ignite_lm", "ignite_lm.*"]),
    package_data={
        "ignite_lm": ["py.typed"],
        "ignite_lm.reporting": ["*.html"],
        "ignite_lm.data.paired": ["*.jinja"],
    },
    install_requires=[
        # .ci/run tries the lowest versions that these allow.
        "torch>=2.8.0,<3",
        "pytorch-ignite>=0.5.5,<0.6",
        "transformers>=5.17.0,<5.28",  # the patches are checked against each release before it is let in
        "tokenizers>=0.23.1",
        "sentencepiece>=0.2.0",
        "protobuf>=4.25.3",
        "safetensors>=0.8.0",
        "huggingface_hub>=1.5.0",
        "tensorboardX>=2.6.2.2",
        "rouge-score>=0.1.2",
        "sacrebleu>=2.4.0",
        "click>=8.1.7",
        "filelock>=3.13.1",
        "jinja2>=3.1.6",  # earlier ones let a template out of its sandbox
        "matplotlib>=3.8.0",
        "numpy>=1.26.4",
        "openpyxl>=3.1.0",
        "pyarrow>=15.0.0",
        "pyyaml>=6.0.1",
        "regex>=2025.10.22",
        "tqdm>=4.66.1",
    ],
    extras_require={
        "lora": ["peft>=0.18.1"],
        "wandb": ["wandb>=0.32"],
        "mlflow": ["mlflow>=3.18"],
        "neptune": ["neptune"],
        "bench": ["accelerate>=1.1"],
        "dev": [
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "hypothesis",
            "peft>=0.18.1",
            "datasets",
            "nbclient",
            "ipykernel",
            "seqeval",
            "ruff",
            "mypy",
        ],
    },
    entry_points={"console_scripts": ["ignite-lm = ignite_lm.run:main"]},
)
