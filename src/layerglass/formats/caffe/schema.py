"""The part of Caffe's binary format that we read. Field numbers are those of caffe.proto in BVLC/caffe."""

from __future__ import annotations

from layerglass.formats.protobuf import declare
from layerglass.formats.wire import DATA, LEFT_IN_FILE

V1_TYPES = {
    "ACCURACY": (1, "Accuracy"),
    "BNLL": (2, "BNLL"),
    "CONCAT": (3, "Concat"),
    "CONVOLUTION": (4, "Convolution"),
    "DATA": (5, "Data"),
    "DROPOUT": (6, "Dropout"),
    "EUCLIDEAN_LOSS": (7, "EuclideanLoss"),
    "FLATTEN": (8, "Flatten"),
    "HDF5_DATA": (9, "HDF5Data"),
    "HDF5_OUTPUT": (10, "HDF5Output"),
    "IM2COL": (11, "Im2col"),
    "IMAGE_DATA": (12, "ImageData"),
    "INFOGAIN_LOSS": (13, "InfogainLoss"),
    "INNER_PRODUCT": (14, "InnerProduct"),
    "LRN": (15, "LRN"),
    "MULTINOMIAL_LOGISTIC_LOSS": (16, "MultinomialLogisticLoss"),
    "POOLING": (17, "Pooling"),
    "RELU": (18, "ReLU"),
    "SIGMOID": (19, "Sigmoid"),
    "SOFTMAX": (20, "Softmax"),
    "SOFTMAX_LOSS": (21, "SoftmaxWithLoss"),
    "SPLIT": (22, "Split"),
    "TANH": (23, "TanH"),
    "WINDOW_DATA": (24, "WindowData"),
    "ELTWISE": (25, "Eltwise"),
    "POWER": (26, "Power"),
    "SIGMOID_CROSS_ENTROPY_LOSS": (27, "SigmoidCrossEntropyLoss"),
    "HINGE_LOSS": (28, "HingeLoss"),
    "MEMORY_DATA": (29, "MemoryData"),
    "ARGMAX": (30, "ArgMax"),
    "THRESHOLD": (31, "Threshold"),
    "DUMMY_DATA": (32, "DummyData"),
    "SLICE": (33, "Slice"),
    "MVN": (34, "MVN"),
    "ABSVAL": (35, "AbsVal"),
    "SILENCE": (36, "Silence"),
    "CONTRASTIVE_LOSS": (37, "ContrastiveLoss"),
    "EXP": (38, "Exp"),
    "DECONVOLUTION": (39, "Deconvolution"),
}
"""For each member of the V1 enum, its number and the name that the type has today."""

LAYOUT = {
    "Net": {2: "V1Layer", 100: "Layer"},
    "Layer": {7: "Blob"},
    "V1Layer": {1: "V0Layer", 6: "Blob"},
    "V0Layer": {50: "Blob"},
    "Blob": {5: DATA, 6: DATA, 8: DATA, 9: DATA},
}

_MESSAGES = {
    "Net": "name=1:string layers=2:V1Layer* input=3:string* input_dim=4:int32* input_shape=8:Shape* layer=100:Layer*",
    "Layer": """name=1:string type=2:string bottom=3:string* top=4:string* param=6:Param* blobs=7:Blob*
        include=8:Rule* exclude=9:Rule* transform_param=100:Transform concat_param=104:Concat
        convolution_param=106:Convolution data_param=107:Data dropout_param=108:Dropout eltwise_param=110:Eltwise
        inner_product_param=117:InnerProduct lrn_param=118:Lrn pooling_param=121:Pooling relu_param=123:Relu
        slice_param=126:Slice reshape_param=133:Reshape flatten_param=135:Flatten input_param=143:Input
        crop_param=144:Crop""",
    "V1Layer": """layer=1:V0Layer bottom=2:string* top=3:string* name=4:string type=5:int32 blobs=6:Blob*
        concat_param=9:Concat convolution_param=10:Convolution data_param=11:Data dropout_param=12:Dropout
        inner_product_param=17:InnerProduct lrn_param=18:Lrn pooling_param=19:Pooling eltwise_param=24:Eltwise
        relu_param=30:Relu slice_param=31:Slice include=32:Rule* exclude=33:Rule* transform_param=36:Transform
        param=1001:string*""",
    "V0Layer": "name=1:string type=2:string",
    "Blob": f"""num=1:int32 channels=2:int32 height=3:int32 width=4:int32 data=5:float* shape=7:Shape
        double_data=8:double* {LEFT_IN_FILE}""",
    "Shape": "dim=1:int64*",
    "Param": "name=1:string",
    "Rule": "phase=1:Phase",
    "Transform": "crop_size=3:uint32",
    "Concat": "concat_dim=1:uint32 axis=2:int32",
    "Convolution": """num_output=1:uint32 bias_term=2:bool pad=3:uint32* kernel_size=4:uint32* group=5:uint32
        stride=6:uint32* pad_h=9:uint32 pad_w=10:uint32 kernel_h=11:uint32 kernel_w=12:uint32 stride_h=13:uint32
        stride_w=14:uint32 axis=16:int32 dilation=18:uint32*""",
    "Crop": "axis=1:int32 offset=2:uint32*",
    "Data": "batch_size=4:uint32",
    "Dropout": "dropout_ratio=1:float",
    "Eltwise": "operation=1:Operation coeff=2:float*",
    "Flatten": "axis=1:int32 end_axis=2:int32",
    "InnerProduct": "num_output=1:uint32 bias_term=2:bool axis=5:int32 transpose=6:bool",
    "Input": "shape=1:Shape*",
    "Lrn": "local_size=1:uint32 alpha=2:float beta=3:float k=5:float",
    "Pooling": """pool=1:Pool kernel_size=2:uint32 stride=3:uint32 pad=4:uint32 kernel_h=5:uint32 kernel_w=6:uint32
        stride_h=7:uint32 stride_w=8:uint32 pad_h=9:uint32 pad_w=10:uint32 global_pooling=12:bool""",
    "Relu": "negative_slope=1:float",
    "Reshape": "shape=1:Shape axis=2:int32 num_axes=3:int32",
    "Slice": "slice_dim=1:uint32 slice_point=2:uint32* axis=3:int32",
}
_ENUMS = {
    "Phase": {"TRAIN": 0, "TEST": 1},
    "Operation": {"PROD": 0, "SUM": 1, "MAX": 2},
    "Pool": {"MAX": 0, "AVE": 1, "STOCHASTIC": 2},
}

Net = declare("caffe", _MESSAGES, _ENUMS)["Net"]
