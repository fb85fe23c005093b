"""LLaVA: every image at one size, with a placeholder for each patch."""

from batchwell_server.core.images import ImagePlan
from batchwell_server.processors.family import Family


class Llava(Family):
    image_classes = ("CLIPImageProcessor", "LlavaImageProcessor", "SiglipImageProcessor")
    options = ("do_pad", "resample")

    def configure(self) -> None:
        settings, images = self.processor.settings, self.processor.image_settings
        self.marker = self.placeholder = settings.get("image_token", "<image>")
        size = images["crop_size" if images.get("do_center_crop") else "size"]
        if not (patch := settings.get("patch_size")):
            raise ValueError("its processor_config.json has no patch_size")
        tokens = (size["height"] // patch) * (size["width"] // patch)
        tokens += settings.get("num_additional_image_tokens", 0)
        if settings.get("vision_feature_select_strategy") == "default":
            tokens -= 1  # The class token's feature is left out.
        self.unit_shape = (3, size["height"], size["width"])
        self.smallest = ImagePlan(units=1, tokens=tokens)
