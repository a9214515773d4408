"""Small pipeline.config files, written as people write them."""

RCNN = """
  faster_rcnn {
    num_classes: 3
    number_of_stages: 3
    image_resizer { keep_aspect_ratio_resizer { min_dimension: 64 max_dimension: 96 } }
    feature_extractor { type: 'faster_rcnn_resnet50' first_stage_features_stride: 8 }
    first_stage_anchor_generator {
      grid_anchor_generator { scales: [0.25, 0.5] aspect_ratios: 1.0 aspect_ratios: 2.0 }
    }
    first_stage_box_predictor_conv_hyperparams { regularizer { l2_regularizer { weight: 4e-5 } } }
    first_stage_max_proposals: 20
    first_stage_localization_loss_weight: 2.0
    initial_crop_size: 14
    maxpool_stride: 2
    second_stage_batch_size: 4
    second_stage_box_predictor {
      mask_rcnn_box_predictor {
        predict_instance_masks: true
        mask_height: 33
        mask_prediction_conv_depth: 0
        use_dropout: True
      }
    }
    second_stage_post_processing {
      batch_non_max_suppression { iou_threshold: 0.6 max_total_detections: 10 }
    }
  }
"""
SSD = """
  ssd {
    image_resizer { fixed_shape_resizer { height: 96 width: 64 } }
    feature_extractor { type: "ssd_mobilenet_v2_fpn_keras" use_depthwise: true }
    anchor_generator { multiscale_anchor_generator { max_level: 6 anchor_scale: 3 } }
    box_predictor {
      weight_shared_convolutional_box_predictor { depth: 32 num_layers_before_predictor: 2 }
    }
  }
"""
CONSTANT = "constant_learning_rate { learning_rate: .003 }"
FINE_TUNES = 'fine_tune_checkpoint: "zoo/model.ckpt" from_detection_checkpoint: true'


def pipeline(
    folder,
    model=RCNN,
    *,
    rate=CONSTANT,
    optimizer="momentum_optimizer",
    training="",
    evaluation="",
    records=("train.record", "test.record"),
    labels="label_map.pbtxt",
    reader="",
):
    readers = [
        f'tf_record_input_reader {{ input_path: "{path}" }} label_map_path: "{labels}"'
        for path in records
    ]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "pipeline.config"
    path.write_text(
        f"# A comment.\nmodel {{{model}}}\n"
        f"train_config: {{\n  batch_size: 2;\n  num_steps: 2\n"
        f"  optimizer {{ {optimizer}: {{ learning_rate: {{ {rate} }} }} }}\n  {training}\n}}\n"
        f"train_input_reader: {{ {readers[0]} }}\neval_config: {{ {evaluation} }}\n"
        f"eval_input_reader: {{ {readers[1]} {reader} }}\n",
        encoding="utf-8",
    )
    return path
