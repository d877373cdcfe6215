from .cifar10 import load_cifar10 as load_cifar10
from .datamodule import ImageDataModule as ImageDataModule
from .digits import load_digits as load_digits
from .folder import load_folder as load_folder
from .images import ImageData as ImageData
