import timm
build = lambda: timm.create_model('test_vit', num_classes=5)