from .classifier import Classifier as Classifier
from .resnet import ResNet as ResNet
