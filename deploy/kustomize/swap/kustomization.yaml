# Replaces the stock provisioner and attacher images, wherever they are used, and changes nothing else.
# Point registry.example/sutler/* at your registry with `images:` in your own kustomization.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  # Kustomize reads a name as a pattern, so these match the images in any registry or mirror.
  # The new tag also replaces a digest that pins the stock image.
  - name: .*/csi-provisioner
    newName: registry.example/sutler/csi-provisioner
    newTag: v0.1.0
  - name: .*/csi-attacher
    newName: registry.example/sutler/csi-attacher
    newTag: v0.1.0
