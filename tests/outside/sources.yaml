# repository: the commit, and the sha256 of each file that is taken from it.
# A fork of huggingface/transformers; this is its main branch at version 5.2.0.dev0.
quic-meetkuma/transformers:
  commit: ae05b2ae619aa28fdfdcb8244009d585b7e1fed7
  files:
    examples/pytorch/language-modeling/run_clm.py: d55f4705f486c6a0b6d2aeb15367129efef1162b84cc60f5cbdb73ec32d4d727
    examples/pytorch/language-modeling/run_clm_no_trainer.py: f4038a958f94409278a2deea7db73af1675f235621f70fd8839dde12e839d9fd
    examples/pytorch/language-modeling/run_mlm.py: 2c14445942a8cb56a640ec110ea40bb31fc3f5952eef0955257ec23ca947c331
    examples/pytorch/text-classification/run_glue.py: 483b2d0d65433017422dca6f41939f621636a80f43053ee42cc1f9b65dd5a495
    examples/pytorch/image-classification/run_image_classification.py: e91ab370e3a4550c3bbc0ae698601226c298a5a2c2642952aed10ab94c18d0e7
    examples/pytorch/contrastive-image-text/run_clip.py: 352cebda3f846067037aedaa969a5a70c63366f1523274379bd92df91d025d21
huggingface/evaluate:
  commit: a7dd338386a4fae9a1767e05eb9ef9479513d9e8
  files:
    metrics/accuracy/accuracy.py: 13c80a4b9777ae25ced377fc1fb74be243653fe233ddc711388c34918f5f63e4
huggingface/diffusers:
  commit: d035dcd7cc7c88e0a154609b62887d50bba9fdc2
  files:
    examples/text_to_image/train_text_to_image.py: d4430bca96ab52aaed12d99132a4410b2db4b1114ec4cf85fb24cc0889ed8408
huggingface/peft:
  commit: a5526d27a9d47d1e8264d5e1b1f96c0fdc79464e
  files:
    examples/sft/train.py: 555ef8a02be3a68b97359253c4e2ab8685f71535cab0aea26937fd6c294e4ac4
    examples/sft/utils.py: d7be043001deeb7c1aa2e277527b82e873a4f0b757ace509a7c3798d159cfa19
huggingface/sentence-transformers:
  commit: 56c9548fd8dbef8ba492f57ac04366900e36f5d4
  files:
    examples/sentence_transformer/unsupervised_learning/SimCSE/train_simcse_from_file.py: 35cc6dcca99abf11ecb910d244244ade5f16199e7473c69c2a9732db4c52ad76
huggingface/trl:
  commit: 35def3ee000a87f6839e66f4b7749b06274ed1b3
  files:
    trl/scripts/sft.py: a7c2365a047edbb7d49a5f3c5d0bb05d72d40c5c75f7836e62e53f28d466f5b7
karpathy/nanoGPT:
  commit: 3adf61e154c3fe3fca428ad6bc3818b27a3b8291
  files:
    train.py: 413bd97b40bb400a2a0d01230e2946f056c263ebac1b7281c2367d964a123085
    model.py: 7c01703240dbec5d554527dc666e35b3df8391d0b117fddc07afcf325a21d11c
    configurator.py: 5cc23aca26b4ab3c0d9e5f82740f4781f9444f42718c15abcee70d93c5aabe8f
deepspeedai/DeepSpeedExamples:
  commit: 45b4b7156c8794a3452a5a7d03dbd8d797068569
  files:
    training/HelloDeepSpeed/train_bert_ds.py: d4804b67d9fd2153123ac9417422a7f68c9c6f8b34cc9e19017ba5385468a420
    training/cifar/cifar10_deepspeed.py: 4ae71cfb528a3b91b8f95eddeb0787eba98db2b4b5b48631f5248f6765234666
# Release 0.21.0.
pytorch/vision:
  commit: 7af698794eded568735f9519593603c1ec889eba
  files:
    references/classification/train.py: 50e351e18f825fe8c87ba1cf0182c93b66f7351dab4588d20acdd5962a1076b9
    references/classification/presets.py: 99e2fcea703726c31d3621806b895a56010d1501bc312b56a05401b0cc177a4e
    references/classification/sampler.py: 2f1a5540a2b4c44ae45f1c0cd3a52c101e79d51a5b7b25f37b388f6b8cea4d24
    references/classification/transforms.py: 8827fd2ca0d1222018f4590e0fa51a8c156b27a1703094fa80c74d147a309233
    references/classification/utils.py: 8f891cd8e2b948c484cb45764a4a517bb1b103470f10b7646330824fd8ef279f
Lightning-AI/pytorch-lightning:
  commit: 7f0c3436cd3f6ad3753125672024fc415cbcb414
  files:
    examples/pytorch/domain_templates/imagenet.py: a7892e5f7fbc0b21d1a6512a899639d69b82037bb0ecc6acfe4366e4700efcd7
Lightning-AI/litgpt:
  commit: 26857050fe3ff627cd714fe92f5838f51a3d5efa
  files:
    config_hub/finetune/llama-3.2-1B/full.yaml: af65796a0dfae8c9a68b4d7d6c908197f8b569f140c27b4870899ba405dd6a5e
