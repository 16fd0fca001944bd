"""SGLang's filters for sampling, which are FlashInfer's."""

from offroad.shims.flashinfer.sampling import top_k_renorm_probs, top_p_renorm_probs

__all__ = ["top_k_renorm_prob", "top_k_renorm_probs", "top_p_renorm_prob", "top_p_renorm_probs"]

top_k_renorm_prob, top_p_renorm_prob = top_k_renorm_probs, top_p_renorm_probs
